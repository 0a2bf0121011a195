//! What a call on the CPU costs beside its kernels: checks on small tensors, the result's allocation on
//! large ones, and working memory.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::cell::RefCell;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use gpunorm::reference::{Case, Kind, Outcome, host_micros};
use gpunorm::{CpuNorm, DType, Layer, Layout, Pass, Slices, TensorDesc, Turns};
use rten_simd::SimdOp;
use rten_vecmath::{Normalize, NormalizeOptions, SumSquare};

static HELD: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    PEAK.fetch_max(HELD.fetch_add(bytes, Relaxed) + bytes, Relaxed);
}

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, allocation: Allocation) -> *mut u8 {
        count(allocation.size() as isize);
        unsafe { System.alloc(allocation) }
    }

    unsafe fn alloc_zeroed(&self, allocation: Allocation) -> *mut u8 {
        count(allocation.size() as isize);
        unsafe { System.alloc_zeroed(allocation) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, allocation: Allocation) {
        count(-(allocation.size() as isize));
        unsafe { System.dealloc(pointer, allocation) }
    }
}

fn main() {
    println!("RMS norm, µs: run, prepared, rten");
    [[1, 576], [1, 4096], [16, 768]].into_iter().for_each(small_calls);
    println!("layer norm, normalize over run");
    [1, 32, 1024, 4096, 24_000, 65_000].into_iter().for_each(allocating);
    println!("MB of operands, and of working memory on fresh threads");
    let (planar, last) = (Layout::Nchw, Layout::Nhwc);
    memory(Kind::BatchTraining, planar, &[2, 8_388_608]);
    memory(Kind::Layer(-1), planar, &[2, 4_000_001]);
    memory(Kind::Layer(-1), planar, &[18, 100_001]);
    memory(Kind::Layer(-1), planar, &[100_000, 3]);
    memory(Kind::Group(32), last, &[1, 640, 32, 32]);
}

fn small_calls([rows, len]: [usize; 2]) {
    let x: Vec<_> = (0..rows * len).map(|index| (index as f32).sin()).collect();
    let (y, scale) = (RefCell::new(x.clone()), vec![1.5; len]);
    let (layer, tensor) =
        (Layer::rms(-1).scale(&scale), TensorDesc::dense(DType::F32, [rows, len]));
    let cpu = CpuNorm::new();
    let prepared = cpu.prepare(&layer, &tensor, Pass::Forward).unwrap();
    let mut run = || {
        cpu.run(&layer, &tensor, Pass::Forward, Slices::new(&x).output(&mut y.borrow_mut()))
            .unwrap()
    };
    let mut run_prepared = || prepared.run(Slices::new(&x).output(&mut y.borrow_mut())).unwrap();
    let mut theirs = vec![MaybeUninit::new(0.0); x.len()];
    let mut rten = || {
        for (x, y) in x.chunks(len).zip(black_box(&mut theirs).chunks_mut(len)) {
            let rstd = (SumSquare::new(x).dispatch() / len as f32 + 1e-5).sqrt().recip();
            let options =
                NormalizeOptions { scale: rstd, element_scale: Some(&scale), ..Default::default() };
            Normalize::new(x, y, options).dispatch();
        }
    };
    let micros = host_micros(Turns::rounds(15), &mut [&mut run, &mut run_prepared, &mut rten]);
    println!("  {rows} × {len}: {micros:.2?}");
}

fn allocating(rows: usize) {
    let x: Vec<_> = (0..rows * 768).map(|index| (index % 101) as f32).collect();
    let (layer, tensor) = (Layer::layer(-1), TensorDesc::dense(DType::F32, [rows, 768]));
    let (cpu, mut y) = (CpuNorm::new(), x.clone());
    let mut run =
        || cpu.run(&layer, &tensor, Pass::Forward, Slices::new(&x).output(&mut y)).unwrap();
    let mut normalize = || drop(black_box(cpu.normalize(&layer, &tensor, &x).unwrap()));
    let micros = host_micros(Turns::rounds(9), &mut [&mut run, &mut normalize]);
    println!("  {:.3} MB: {:.2}", size_of_val(&x[..]) as f64 / 1e6, micros[1] / micros[0]);
}

fn memory(kind: Kind, layout: Layout, shape: &[usize]) {
    let case = Case::new(kind, DType::BF16, layout, shape).with_backward();
    let data = case.data();
    let (layer, tensor) = (case.layer(&data), case.tensor());
    let mut arrays = Outcome::blank(&case, &data).into_arrays(&case, &data);
    print!("  {case}:");
    for pass in case.passes() {
        let operands = layer.operands(&tensor, pass).unwrap();
        let (pool, slices) = (
            rayon::ThreadPoolBuilder::new().build().unwrap(),
            arrays.slices(&operands, &case.aliasing()),
        );
        let before = HELD.load(Relaxed);
        PEAK.store(before, Relaxed);
        pool.install(|| CpuNorm::new().run(&layer, &tensor, pass, slices)).unwrap();
        let given: usize = operands.iter().map(|desc| desc.bytes()).sum();
        print!(" {:.1} and {:.2};", given as f64 / 1e6, (PEAK.load(Relaxed) - before) as f64 / 1e6);
    }
    println!();
}
