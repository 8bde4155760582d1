//! Parallel loops on libtorch's intra-op threads. Those threads spin while idle, so a second pool would compete with
//! them for the cores.

use std::ffi::c_void;
use std::sync::Mutex;

use tch::{Device, Kind, Tensor};

use super::ffi;
use super::floats::floats_mut;
use crate::error::Result;

/// Runs `work` on each item, on whichever thread is free. The result must not depend on which thread that is.
pub(crate) fn for_each<Item>(
    items: impl Iterator<Item = Item> + Send,
    work: impl Fn(Item) + Sync,
) -> Result<()> {
    for_each_with_scratch(items, 0, |item, _| work(item))
}

/// Runs `work` on each item like [`for_each`], and gives each thread an uninitialised scratch buffer of at least
/// `len` floats.
pub(crate) fn for_each_with_scratch<Item>(
    items: impl Iterator<Item = Item> + Send,
    len: usize,
    work: impl Fn(Item, &mut [f32]) + Sync,
) -> Result<()> {
    let max_items = items.size_hint().1.unwrap_or(usize::MAX);
    let threads = (tch::get_num_threads() as usize).min(max_items).max(1);
    // Each buffer is a whole number of cache lines, so that no two threads share a line.
    let len = len.max(1).next_multiple_of(16);
    let mut scratch = Tensor::f_empty([(threads * len) as i64], (Kind::Float, Device::Cpu))?;

    let items = Mutex::new(items);
    let scratches = Mutex::new(floats_mut::<f32>(&mut scratch)?.chunks_mut(len));
    on_threads(threads, &|| {
        if let Some(scratch) = next(&scratches) {
            while let Some(item) = next(&items) {
                work(item, scratch);
            }
        }
    })
}

/// Takes the next item of a shared iterator, and releases the lock before returning.
fn next<Items: Iterator>(items: &Mutex<Items>) -> Option<Items::Item> {
    items.lock().ok()?.next()
}

/// Calls `work` on up to `threads` threads at once, and waits for all of them.
fn on_threads(threads: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
    extern "C" fn call(work: *const c_void) {
        // SAFETY: `work` is the reference that was passed below, which outlives the shim's call.
        unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
    }
    if threads == 1 {
        work();
        return Ok(());
    }
    // SAFETY: `work` may be shared between threads, and the shim returns only when all of them are done with it.
    unsafe { ffi::check(ffi::zrl_on_threads(threads as i64, call, (&raw const work).cast())) }
}
