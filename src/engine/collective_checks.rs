//! Checks a process group's collectives against their exact results.
//!
//! NCCL makes a communicator only at its first collective. It takes its buffers then, and finds a wrong network only then.
//! So each group on a GPU runs a checked collective of every kind that it is for, as soon as it is made.

use tch::{Kind, Tensor};

use crate::distributed::{ProcessGroup, World};
use crate::error::{Error, Result};
use crate::ops::check::{CheckResult, relative_error};
use crate::ops::random;
use crate::torch::catch_out_of_memory;

const CHECKED_ELEMENTS: usize = 100_008;
/// In the check of an all-to-all, each rank sends each other one a small multiple of this many elements.
const ELEMENTS_OF_A_MESSAGE: usize = 1001;

/// Collective. Refuses an NCCL group whose collectives give wrong results.
pub(super) fn require_working(
    world: &World,
    group: &ProcessGroup,
    checks: impl FnOnce(&ProcessGroup) -> Result<Vec<CheckResult>>,
) -> Result<()> {
    if !group.device.is_cuda() || group.size == 1 {
        return Ok(());
    }
    let wrong = catch_out_of_memory(|| checks(group))?.into_iter().find(|result| !result.is_good());
    world.agree(wrong.map_or(Ok(()), |result| {
        Err(Error::Failure(format!(
            "the {} between these GPUs is wrong: {}. Nothing was trained. Try NCCL_P2P_DISABLE=1, and `zrl doctor`",
            result.name,
            result.describe()
        )))
    }))
}

/// Collective. Runs each kind of collective that weights and gradients need on `group`, and compares its result with the exact one.
pub(super) fn check_collectives(group: &ProcessGroup) -> Result<Vec<CheckResult>> {
    let device = group.device;
    let all = |len| (0..group.size).map(|rank| values_of_rank(rank, len)).collect::<Result<Vec<Tensor>>>();
    let mut all_gather_error = 0.0;
    for kind in [Kind::Float, Kind::BFloat16, Kind::Uint8] {
        let own = values_of_rank(group.rank, CHECKED_ELEMENTS)?.f_to_kind(kind)?.f_to_device(device)?;
        all_gather_error +=
            relative_error(&group.all_gather(&own)?.wait()?, &Tensor::f_cat(&all(CHECKED_ELEMENTS)?, 0)?)?;
    }
    let len = CHECKED_ELEMENTS.next_multiple_of(group.size);
    let own = values_of_rank(group.rank, len)?.f_to_device(device)?;
    let sum = Tensor::f_stack(&all(len)?, 0)?.f_sum_dim_intlist(0, false, None)?;
    let shard = sum.f_view([group.size as i64, -1])?.f_select(0, group.rank as i64)?;
    Ok(vec![
        CheckResult::new("all-gather", Ok(all_gather_error), 0.0),
        CheckResult::new("reduce-scatter", relative_error(&group.reduce_scatter(&own)?.wait()?, &shard), 0.0),
        CheckResult::new("all-reduce", relative_error(&group.all_reduce(&own)?.wait()?, &sum), 0.0),
    ])
}

/// Collective. Runs an all-to-all whose messages differ in size. None is empty, so that NCCL connects every pair of ranks now.
pub(super) fn check_all_to_all(group: &ProcessGroup) -> Result<CheckResult> {
    let message = |from: usize, to: usize| {
        values_of_rank(from * group.size + to, (1 + (from + 2 * to) % 3) * ELEMENTS_OF_A_MESSAGE)
    };
    let sent = (0..group.size).map(|to| message(group.rank, to)).collect::<Result<Vec<_>>>()?;
    let expected = (0..group.size).map(|from| message(from, group.rank)).collect::<Result<Vec<_>>>()?;
    let sizes = |messages: &[Tensor]| Vec::from_iter(messages.iter().map(|own| own.numel() as i64));
    let own = Tensor::f_cat(&sent, 0)?.f_to_kind(Kind::BFloat16)?.f_to_device(group.device)?;
    let received = group.all_to_all(&own, &sizes(&sent), &sizes(&expected))?;
    Ok(CheckResult::new("all-to-all", relative_error(&received, &Tensor::f_cat(&expected, 0)?), 0.0))
}

/// Returns whole numbers below 256, which every type holds and fp32 sums exactly.
fn values_of_rank(rank: usize, len: usize) -> Result<Tensor> {
    Ok(random::uniform_tensor(rank as u64, 0..len, 100.0)?.f_abs()?.f_floor()?)
}
