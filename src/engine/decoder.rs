//! Replays decoding steps as CUDA graphs, and keeps the graphs from one generation to the next.
//!
//! A step launches hundreds of short kernels, and the host cannot launch them as fast as a GPU runs them. So the first step with
//! some number of rows runs eagerly and is then captured, and each later one costs an upload, a replay and a download.
//!
//! A graph holds the addresses of the weights and of the KV cache, whose memory goes back to training between generations. The
//! caching allocator usually gives the next generation the same addresses. If it does not, the steps are captured again.

use std::collections::BTreeMap;

use tch::{Device, Kind, Tensor};

use crate::error::{Error, Result};
use crate::model::GenerationSize;
use crate::ops::Compute;
use crate::ops::check::relative_error;
use crate::pack::{PreparedPack, Upload};
use crate::torch::{CudaGraph, catch_out_of_memory};

/// A replay launches the same kernels, but cuBLAS may choose another algorithm for another stream's workspace.
const TOLERANCE_IN_FP32: f64 = 1e-4;
const TOLERANCE_IN_BF16: f64 = 4e-2;

/// The work of one decoding step.
pub(super) trait DecodingStep {
    fn compute(&self) -> Compute;

    fn rows(&self) -> usize;

    fn uploads(&self) -> Vec<Upload<'_>>;

    /// Launches the step's kernels on `inputs`, which were made from `uploads`.
    fn launch(&self, inputs: &mut PreparedPack) -> Result<StepOutputs>;

    fn launch_for_capture(&self, inputs: &mut PreparedPack) -> Result<StepOutputs>;

    /// Returns whether the latest launch has read values on the host.
    fn depends_on_host(&self) -> bool;

    /// Returns a hash of all that a graph would capture beside its inputs: addresses, shapes and settings.
    fn signature(&self) -> u64;

    /// Sets `Decode::advances_states`.
    fn advance_states(&mut self, advances: bool);

    fn run_eagerly(&self) -> Result<StepOutputs> {
        self.launch(&mut PreparedPack::new(self.uploads(), self.compute().device)?)
    }
}

pub(super) struct StepOutputs {
    pub logits: Tensor,
    /// The result of `TokenSampler::draw`.
    pub table: Tensor,
}

/// A model's decoding state, which lasts for the whole run.
#[derive(Default)]
pub(super) struct Decoder {
    /// The largest generation so far. The cache keeps its size, and so has a chance to keep its address.
    size: GenerationSize,
    signature: u64,
    /// The graph of each number of rows. All share one pool of memory, since each one's outputs are read before the next runs.
    graphs: BTreeMap<usize, CapturedStep>,
    trust: Trust,
    /// The reason why graphs were given up, until someone takes it to tell the user.
    pub warning: Option<String>,
}

#[derive(Default, PartialEq)]
enum Trust {
    /// No replay has been compared with an eager step yet.
    #[default]
    Untested,
    Trusted,
    GivenUp,
}

struct CapturedStep {
    inputs: PreparedPack,
    outputs: StepOutputs,
    graph: CudaGraph,
}

impl Decoder {
    /// Returns the number of rows that a step is padded to: a power of two, or from 24 on also the middle between two.
    pub(super) fn padded(rows: usize) -> usize {
        let power = rows.next_power_of_two();
        if power >= 32 { rows.next_multiple_of(power / 4) } else { power }
    }

    pub(super) fn size_for(&mut self, wanted: GenerationSize) -> GenerationSize {
        self.size = wanted.at_least(self.size);
        self.size
    }

    pub(super) fn can_capture(&self) -> bool {
        self.trust != Trust::GivenUp
    }

    /// Runs a step, and returns its outputs, which are valid until the next.
    pub(super) fn run(&mut self, step: &mut impl DecodingStep) -> Result<StepOutputs> {
        if step.signature() != self.signature {
            self.signature = step.signature();
            self.graphs.clear();
        }
        if let Some(captured) = self.graphs.get(&step.rows()).filter(|_| self.trust == Trust::Untested) {
            match captured.difference_from_eager(step)? {
                Some(difference) => self.give_up(&format!("a replayed step {difference}")),
                None => self.trust = Trust::Trusted,
            }
        }
        if let Some(captured) = self.graphs.get(&step.rows()) {
            let StepOutputs { logits, table } = captured.replay(step)?;
            return Ok(StepOutputs { logits: logits.shallow_clone(), table: table.shallow_clone() });
        }

        // The eager step also loads the kernels and makes cuBLAS's handle, which a capture must not do.
        let mut inputs = PreparedPack::new(step.uploads(), step.compute().device)?;
        let outputs = step.launch(&mut inputs)?;
        if step.depends_on_host() {
            self.trust = Trust::GivenUp;
        } else if self.can_capture() {
            self.capture(step, inputs);
        }
        Ok(outputs)
    }

    fn capture(&mut self, step: &impl DecodingStep, mut inputs: PreparedPack) {
        let neighbour = self.graphs.values().next().map(|captured| &captured.graph);
        let launch = || step.launch_for_capture(&mut inputs);
        match catch_out_of_memory(|| CudaGraph::capture(step.compute().device, neighbour, launch)) {
            Ok((graph, outputs)) => {
                drop(self.graphs.insert(step.rows(), CapturedStep { inputs, outputs, graph }))
            }
            Err(Error::OutOfMemory(_)) => self.give_up("the GPU has no memory left for one"),
            Err(error) => self.give_up(&format!("a capture fails with: {error}")),
        }
    }

    fn give_up(&mut self, reason: &str) {
        self.trust = Trust::GivenUp;
        self.graphs.clear();
        self.warning =
            Some(format!("decoding runs without CUDA graphs, and so more slowly, because {reason}"));
    }
}

impl CapturedStep {
    fn replay(&self, step: &impl DecodingStep) -> Result<&StepOutputs> {
        self.inputs.refill(step.uploads())?;
        self.graph.replay()?;
        Ok(&self.outputs)
    }

    /// Describes how a replay differs from the eager step, if it does. The inputs are not those of the capture, so a value that
    /// the graph has wrongly kept shows too.
    fn difference_from_eager(&self, step: &mut impl DecodingStep) -> Result<Option<String>> {
        step.advance_states(false);
        // The replay goes first, so that it cannot read what the eager step has written to the cache.
        let replayed = self.replay(step)?;
        let eager = step.run_eagerly()?;
        step.advance_states(true);

        let error = relative_error(&replayed.logits, &eager.logits.f_to_device(Device::Cpu)?)?;
        let tolerance =
            if step.compute().kind == Kind::Float { TOLERANCE_IN_FP32 } else { TOLERANCE_IN_BF16 };
        if error > tolerance || error.is_nan() {
            return Ok(Some(format!("has logits that are off by {error:.1e}")));
        }
        // Only equal logits must give equal tokens, and a GPU's unordered sums may still move a few.
        let [replayed_tokens, eager_tokens] = [replayed, &eager].map(|outputs| outputs.table.f_select(1, 0));
        let differing = i64::try_from(replayed_tokens?.f_ne_tensor(&eager_tokens?)?.f_sum(None)?)?;
        Ok((error == 0.0 && differing as usize > step.rows() / 16).then(|| "samples other tokens".into()))
    }
}
