//! Loops on libtorch's own threads. A second pool would fight them for the cores, since they spin while idle.

use std::ffi::c_void;
use std::sync::Mutex;

use tch::{Device, Kind, Tensor};

use super::{ffi, floats_mut};
use crate::error::Result;

/// Hands each item to whichever thread is free. The result must not depend on which that is.
pub(crate) fn for_each<Item>(
    items: impl Iterator<Item = Item> + Send,
    work: impl Fn(Item) + Sync,
) -> Result<()> {
    for_each_with_scratch(items, 0, |item, _| work(item))
}

/// The same, with `len` numbers of scratch for each thread. They have no particular values.
pub(crate) fn for_each_with_scratch<Item>(
    items: impl Iterator<Item = Item> + Send,
    len: usize,
    work: impl Fn(Item, &mut [f32]) + Sync,
) -> Result<()> {
    let threads = (tch::get_num_threads() as usize).min(items.size_hint().1.unwrap_or(usize::MAX)).max(1);
    // Whole cache lines, so that no two threads share one.
    let len = len.max(1).next_multiple_of(16);
    let mut scratch = Tensor::f_empty([(threads * len) as i64], (Kind::Float, Device::Cpu))?;
    let (items, scratches) =
        (Mutex::new(items), Mutex::new(floats_mut::<f32>(&mut scratch)?.chunks_mut(len)));
    on_threads(threads, &|| {
        if let Some(scratch) = next(&scratches) {
            while let Some(item) = next(&items) {
                work(item, scratch);
            }
        }
    })
}

fn next<Items: Iterator>(items: &Mutex<Items>) -> Option<Items::Item> {
    items.lock().ok()?.next()
}

fn on_threads(threads: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
    extern "C" fn call(work: *const c_void) {
        // SAFETY: it is the reference that was passed below, which outlives the shim's call.
        unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
    }
    if threads == 1 {
        work();
        return Ok(());
    }
    // SAFETY: `work` may be shared between threads, and the shim returns only when all of them are done with it.
    unsafe { ffi::check(ffi::zrl_on_threads(threads as i64, call, (&raw const work).cast())) }
}
