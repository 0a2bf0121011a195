// What layers are timed beside: one read and one write of each 16 bytes.

@group(0) @binding(0) var<storage, read> source: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> destination: array<vec4<u32>>;

@compute @workgroup_size(256)
fn yardstick(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = min(workgroup.x * 1024u + thread + vec4(0u, 256u, 512u, 768u), vec4(arrayLength(&source) - 1u));
    let a = source[index.x];
    let b = source[index.y];
    let c = source[index.z];
    let d = source[index.w];
    destination[index.x] = a;
    destination[index.y] = b;
    destination[index.z] = c;
    destination[index.w] = d;
}
