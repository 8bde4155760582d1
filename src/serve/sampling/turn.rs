//! One turn of sampling, in which every rank has one model gathered and decodes its share of that model's streams.
//!
//! A turn lasts for as long as nothing else wants the ranks. Only one model's weights and KV cache are in memory at a time, and
//! none during a job's step, so sampling needs no memory that the job's plan has given away.

use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::activity;
use crate::distributed::World;
use crate::engine::{
    CompletionQueue, ContinuousBatch, Engine, LoadRequest, Model, Placement, Sampling, StreamedToken,
};
use crate::error::{Error, Result};
use crate::hub::Pins;
use crate::model::{GenerationSize, ModelSource};
use crate::ops::TokenSampler;
use crate::planner::scoring_micro_tokens;
use crate::recipe::{ModelSettings, Recipe};
use crate::reporter::{Reporter, Silent};
use crate::serve::job_store::JobStore;
use crate::serve::served::queue::{Assignment, Orders, ServedWeights};
use crate::torch::catch_out_of_memory;
use crate::train::SharedBase;

/// While other work waits, a turn still decodes for this long.
const SHORTEST_TURN: Duration = Duration::from_secs(2);
/// A turn also lasts this many times as long as its start, which loads the model and prefills its unfinished streams again.
const TURN_OVER_START: u32 = 4;
/// Several ranks exchange their tokens this often.
const EXCHANGE_INTERVAL: Duration = Duration::from_millis(40);
const POLL: Duration = Duration::from_millis(50);
/// The KV cache has at most this many tokens for each row of the batch. If the streams are longer, fewer run at once.
const CACHED_TOKENS_OF_A_ROW: usize = 2048;

pub(in crate::serve) struct Turn<'server> {
    pub world: &'server World,
    pub recipe: &'server Recipe,
    pub base: &'server SharedBase,
    /// Only rank 0 has the job store.
    pub job_store: Option<&'server JobStore>,
    pub console: &'server dyn Reporter,
    pub weights: &'server ServedWeights,
    /// Whether a job waits to make its next step.
    pub interrupts_job: bool,
}

impl Turn<'_> {
    /// Collective.
    pub fn run(&self, engine: &mut Engine) -> Result<()> {
        let began = Instant::now();
        let mut model = self.load_model(engine)?;
        let mut batch = self.start_batch(engine, &mut model)?;
        let mut deadline = None;
        while let Some(orders) = self.world.on_first_rank(|| Ok(self.next_orders(deadline)))? {
            let results = catch_out_of_memory(|| self.decode(&mut batch, orders));
            batch.serve_other_ranks(results.as_ref().err())?;
            let all = self.world.all_gather_object(results)?;
            if let Some(job_store) = self.job_store {
                job_store.streams.deliver(all.into_iter().flatten());
            }
            deadline.get_or_insert(Instant::now() + SHORTEST_TURN.max(TURN_OVER_START * began.elapsed()));
        }
        if let Some(warning) = model.take_decoding_warning() {
            self.console.warn(&warning);
        }
        Ok(())
    }

    fn load_model(&self, engine: &mut Engine) -> Result<Model> {
        let base = self.base.source();
        let pins = Pins::default();
        let source = self.world.agree(match self.weights {
            ServedWeights::Base => Ok(base.clone()),
            ServedWeights::Adapter(folder) => {
                base.with_adapter(Some(&folder.to_string_lossy()), &pins, &Silent)
            }
            ServedWeights::Whole(folder) => {
                let settings = ModelSettings { path: folder.to_string_lossy().into(), ..Default::default() };
                ModelSource::base(&settings, 0, &pins, &Silent)
            }
        })?;
        source.require_language_model()?;
        // An adapter that has added tokens has a base with more rows.
        let shares_base =
            !matches!(self.weights, ServedWeights::Whole(_)) && source.new_tokens() == base.new_tokens();
        let placement = &Placement::of(&self.recipe.model);
        let base = if shares_base { Some(&self.base.model) } else { None };
        engine.add(LoadRequest { source: &source, placement, trains: false, base })
    }

    fn start_batch(&self, engine: &mut Engine, model: &mut Model) -> Result<ContinuousBatch<'static>> {
        let rows = self.recipe.generation.batch_size_on(engine.compute.device.is_cuda());
        let longest = self.recipe.serve.max_length.min(self.base.context().unwrap_or(usize::MAX));
        let tokens = longest.max(rows * CACHED_TOKENS_OF_A_ROW.min(longest));
        let size = GenerationSize { sequences: rows, held: rows, longest, tokens };
        if engine.group.any([!engine.has_room_to_generate(model, size)])? == [true] {
            return Err(Error::Failure(format!(
                "a rank has no room for the whole model with a sequence of {longest} tokens (serve.max_length)"
            )));
        }
        let sampling = Sampling {
            max_tokens: longest,
            sampler: TokenSampler::GREEDY,
            batch_size: rows,
            micro_tokens: engine.own_part_of_a_pack(scoring_micro_tokens(self.recipe, engine)),
        };
        let gathered = engine.gather(model, size)?.with_independent_rows();
        self.world
            .agree(catch_out_of_memory(|| ContinuousBatch::new(gathered, &sampling, Rc::new(|_| false))))
    }

    /// Waits on rank 0 until there is something to decode, or returns `None` when the turn is over. `deadline` is unset before the
    /// first tokens.
    fn next_orders(&self, deadline: Option<Instant>) -> Option<Orders> {
        let job_store = self.job_store?;
        while !self.console.wants_stop() {
            // Waiting for a request is all that an idle server can do, so each round counts.
            activity::advance();
            let (has_own, has_others) = job_store.streams.demand(self.weights);
            let is_wanted = has_others || self.interrupts_job || job_store.has_other_work(self.weights);
            if is_wanted && (!has_own || deadline.is_some_and(|deadline| Instant::now() > deadline)) {
                return None;
            }
            if has_own {
                return Some(job_store.streams.take_orders(self.weights, self.world.size()));
            }
            job_store.retry_unsaved_records();
            job_store.wait_for_work(POLL);
        }
        None
    }

    /// Follows the orders, and decodes until the next exchange. A stream that cannot be submitted fails alone.
    fn decode(
        &self,
        batch: &mut ContinuousBatch,
        Orders { new, cancelled }: Orders,
    ) -> Result<Vec<(usize, Result<StreamedToken>)>> {
        cancelled.into_iter().for_each(|id| batch.cancel(id));
        let mut results = Vec::new();
        for Assignment { id, stream, .. } in new.into_iter().filter(|own| own.rank == self.world.rank()) {
            if let Err(error) = batch.submit_stream(id, stream) {
                results.push((id, Err(error)));
            }
        }
        let began = Instant::now();
        batch.step()?;
        while self.world.size() > 1 && !batch.is_idle() && began.elapsed() < EXCHANGE_INTERVAL {
            batch.step()?;
        }
        results.extend(batch.take_streamed().into_iter().map(|(id, token)| (id, Ok(token))));
        Ok(results)
    }
}
