//! Measures what it costs three CPU ranks to exchange a step's samples. `make bench-exchange` runs it.

use std::fs;
use std::time::Instant;

use crate::distributed::World;
use crate::engine::Generated;
use crate::ops::random;
use crate::testing::{TestDevice, on_ranks_of};

const TOKENS_IN_A_SAMPLE: u64 = 512;
const REPEATS: usize = 7;

#[test]
#[ignore = "a benchmark"]
fn exchanging_samples() {
    on_ranks_of(TestDevice::Cpu, &[3], |world, _| {
        // The first long message connects the ranks, which a run does only once.
        measure(world, 100_000);
        let mut earlier: Option<[f64; 2]> = None;
        for tokens in [400_000, 4_000_000] {
            let mut costs: Vec<_> = (0..REPEATS).map(|_| measure(world, tokens)).collect();
            // Later repeats reuse memory that the first has freed, so the largest growth is the cost.
            let mebibytes = costs.iter().map(|[_, mebibytes]| *mebibytes).fold(0.0, f64::max);
            costs.sort_by(|one, other| one[0].total_cmp(&other[0]));
            let seconds = costs[REPEATS / 2][0];
            let ratios = earlier.map(|[time, memory]| {
                format!(", which is {:.1} and {:.1} times as much", seconds / time, mebibytes / memory)
            });
            if world.rank() == 0 {
                println!(
                    "{tokens} tokens: {seconds:.3} s and {mebibytes:.1} MiB{}",
                    ratios.unwrap_or_default()
                );
            }
            earlier = Some([seconds, mebibytes]);
        }
    });
}

/// Returns the seconds of one exchange, and the MiB by which it raises a rank's peak memory, each on the worst rank.
fn measure(world: &World, tokens: u64) -> [f64; 2] {
    let sample = |key| Generated {
        tokens: (0..TOKENS_IN_A_SAMPLE).map(|index| (random::bits(key, index) % 150_000) as u32).collect(),
        logprobs: (0..TOKENS_IN_A_SAMPLE).map(|index| (-random::uniform(key, index)).ln_1p()).collect(),
        ..Generated::default()
    };
    let own: Vec<_> = (0..tokens / TOKENS_IN_A_SAMPLE / world.size() as u64).map(sample).collect();
    // Writing this resets the kernel's record of the peak.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = peak_mebibytes();
    world.agree(Ok(())).unwrap();

    let began = Instant::now();
    let all = world.all_gather_object(Ok(own)).unwrap();
    let cost = [began.elapsed().as_secs_f64(), peak_mebibytes() - before];
    assert_eq!(all.len(), world.size());
    let costs = world.all_gather_object(Ok(cost)).unwrap();
    [0, 1].map(|part| costs.iter().map(|cost| cost[part]).fold(0.0, f64::max))
}

fn peak_mebibytes() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<f64>().unwrap() / 1024.0
}
