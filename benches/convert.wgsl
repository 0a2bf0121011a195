// What an app needs around a layer that takes only floats: RGBA8 to planar f32, and back.

@group(0) @binding(0) var frame: texture_2d<f32>;
@group(0) @binding(1) var<storage, read_write> planes: array<f32>;
@group(0) @binding(2) var result: texture_storage_2d<rgba8unorm, write>;

@compute @workgroup_size(64)
fn widen(@builtin(global_invocation_id) id: vec3u) {
    let size = textureDimensions(frame);
    let colour = textureLoad(frame, id.xy, 0);
    let first = id.y * size.x + id.x;
    planes[first] = colour.r;
    planes[first + size.x * size.y] = colour.g;
    planes[first + 2u * size.x * size.y] = colour.b;
}

@compute @workgroup_size(64)
fn narrow(@builtin(global_invocation_id) id: vec3u) {
    let size = textureDimensions(result);
    let first = id.y * size.x + id.x;
    let plane = size.x * size.y;
    textureStore(result, id.xy, vec4(planes[first], planes[first + plane], planes[first + 2u * plane], 1.0));
}
