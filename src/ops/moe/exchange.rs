//! Expert parallelism: each rank of a group owns whole experts, and tokens travel to them and back by all-to-all.
//!
//! The ranks first tell each other how many rows they have for each expert, which is the host's one wait in a layer. No token is dropped,
//! and yet a rank's memory is bounded: it takes at most `MOST_RECEIVED_ROWS` times as many rows at once as any rank sends. If more choose
//! its experts, all ranks make further rounds, whose number follows from the counts that all of them have. Only the first round keeps its
//! activations, and the backward pass computes the others again.

use std::ops::Range;
use std::rc::Rc;

use tch::Tensor;

use super::expert_rows::ExpertRows;
use super::routing::Routing;
use crate::distributed::ProcessGroup;
use crate::error::Result;
use crate::ops::tape::graph::required;
use crate::ops::{Compute, Graph, OpKind, Permutation, StageOutputs, Tape, Value, Weights};
use crate::pack::even_part;

/// The rows that a rank takes in one round, as a multiple of the most that any rank sends.
pub(crate) const MOST_RECEIVED_ROWS: f64 = 1.25;
/// A round may always have this part of a tile's number of rows, so that a decoding step's few rows need only one.
const ROUNDS_IN_A_TILE: usize = 8;

/// One rank's part in one round.
struct Round {
    group: Rc<ProcessGroup>,
    /// For each rank, the sorted rows of this one that go there.
    sent: Vec<Range<i64>>,
    /// The number of rows that come from each rank.
    received: Vec<i64>,
    /// The rows arrive sorted by sender, and this sorts them by expert.
    order: Permutation,
    by_expert: ExpertRows,
}

impl Graph<'_> {
    /// Returns each token's weighted sum of its experts' outputs. `experts` maps rows that are sorted by expert to as many of the same
    /// width. It is a collective if the experts are divided among ranks.
    pub fn through_experts(
        &mut self,
        input: &Value,
        routing: &Routing,
        experts: impl Fn(&mut Graph, &Value, &ExpertRows) -> Result<Value> + 'static,
    ) -> Result<Value> {
        let sorted = self.dispatch(input, routing)?;
        let Some(group) = self.weights.expert_group.clone() else {
            let outputs = experts(self, &sorted, &routing.by_expert)?;
            return self.combine(&outputs, routing);
        };
        let compute = self.compute;
        let rounds = Round::all(compute, &group, &routing.by_expert)?;
        let mut outputs = None;
        let mut first_tape = None;
        for (index, round) in rounds.iter().enumerate() {
            let rows = round.to_experts(&sorted.tensor)?;
            self.weights.profile.ended(OpKind::Waiting);
            let (results, tape) =
                round.compute(compute, self.weights, rows, index == 0 && self.is_recording(), &experts)?;
            first_tape = first_tape.or(tape);
            round.to_tokens(&results, &mut outputs, &sorted.tensor)?;
        }

        let saved = (rounds.len() > 1).then(|| (input.save_for_backward(), routing.sorter()));
        let outputs =
            self.record(OpKind::Waiting, required(outputs)?, &[&sorted], move |gradient, weights| {
                let sorted = saved.map(|(input, sort)| sort(&input()?)).transpose()?;
                let mut grad_sorted = None;
                for (index, round) in rounds.iter().enumerate() {
                    let tape = match &sorted {
                        Some(sorted) if index > 0 => {
                            round.compute(compute, weights, round.to_experts(sorted)?, true, &experts)?.1
                        }
                        _ => first_tape.take(),
                    };
                    let mut gradients = round.to_experts(gradient)?;
                    weights.profile.ended(OpKind::Waiting);
                    if let Some(tape) = tape {
                        gradients = required(
                            tape.backward(StageOutputs::Hidden(vec![Some(gradients)]), weights)?.remove(0),
                        )?;
                    }
                    round.to_tokens(&gradients, &mut grad_sorted, gradient)?;
                }
                Ok(vec![required(grad_sorted)?])
            });
        drop(sorted);
        self.combine(&outputs, routing)
    }
}

impl Round {
    /// Collective. Returns the rounds in which the `own` sorted rows, and those of the other ranks, reach their experts.
    fn all(compute: Compute, group: &Rc<ProcessGroup>, own: &ExpertRows) -> Result<Vec<Self>> {
        let all_ends = group.all_gather_counts(&own.ends(compute.device)?)?;
        let table = RowTable { ends: all_ends.chunks(own.layer_experts as usize).collect() };
        let most_sent = table.ends.iter().filter_map(|ends| ends.last()).max().copied().unwrap_or(0);
        let least_capacity = (compute.tile_tokens / ROUNDS_IN_A_TILE).clamp(1, i32::MAX as usize) as i64;
        let capacity = ((MOST_RECEIVED_ROWS * most_sent as f64) as i64).max(least_capacity);
        let most_received = (0..group.size).map(|rank| table.rows_for(rank)).max().unwrap_or(0);

        let mut rounds = Vec::new();
        for first in (0..most_received).step_by(capacity as usize) {
            let window = first..first + capacity;
            let sent_to = |rank| {
                let own_rows = |window| {
                    table
                        .blocks(rank, window)
                        .filter(|block| block.sender == group.rank)
                        .map(|block| block.rows)
                        .sum::<i64>()
                };
                let start = table.start(group.rank, table.experts_of(rank).start) + own_rows(0..first);
                start..start + own_rows(window.clone())
            };
            let experts = table.experts_of(group.rank);
            let (mut received, mut sizes) = (vec![0; group.size], vec![0; experts.len()]);
            for Block { sender, expert, rows } in table.blocks(group.rank, window.clone()) {
                received[sender] += rows;
                sizes[expert - experts.start] += rows;
            }
            let mut next_of_sender: Vec<i64> =
                (0..group.size).map(|sender| received[..sender].iter().sum()).collect();
            let mut order = Vec::new();
            for Block { sender, rows, .. } in table.blocks(group.rank, window.clone()) {
                order.extend(next_of_sender[sender]..next_of_sender[sender] + rows);
                next_of_sender[sender] += rows;
            }
            rounds.push(Self {
                group: group.clone(),
                sent: (0..group.size).map(sent_to).collect(),
                received,
                order: Permutation::new(order, compute.device)?,
                by_expert: own.with_rows_of(experts, sizes)?,
            });
        }
        Ok(rounds)
    }

    fn sent_counts(&self) -> Vec<i64> {
        self.sent.iter().map(|rows| rows.end - rows.start).collect()
    }

    /// Returns views of the `sorted` rows that go to each rank, or `None` if this round has all of them, in their order.
    fn parts_of(&self, sorted: &Tensor) -> Result<Option<Vec<Tensor>>> {
        if self.sent_counts().iter().sum::<i64>() == sorted.size2()?.0 {
            return Ok(None);
        }
        let parts = self.sent.iter().map(|rows| sorted.f_narrow(0, rows.start, rows.end - rows.start));
        Ok(Some(parts.collect::<Result<_, _>>()?))
    }

    /// Collective. Sends this round's part of the `sorted` rows, and returns the rows of this rank's experts.
    fn to_experts(&self, sorted: &Tensor) -> Result<Tensor> {
        let message = match self.parts_of(sorted)? {
            Some(parts) => &Tensor::f_cat(&parts, 0)?,
            None => sorted,
        };
        self.order.apply(&self.group.all_to_all(message, &self.sent_counts(), &self.received)?)
    }

    /// Collective. Undoes `to_experts`, and writes the rows that return into `sorted`, which has the shape of `like`.
    fn to_tokens(&self, rows: &Tensor, sorted: &mut Option<Tensor>, like: &Tensor) -> Result<()> {
        let returned = self.group.all_to_all(&self.order.undo(rows)?, &self.received, &self.sent_counts())?;
        if returned.size() == like.size() {
            *sorted = Some(returned);
            return Ok(());
        }
        let whole = match sorted {
            Some(whole) => whole,
            None => sorted.insert(like.f_empty_like()?),
        };
        let places = self.parts_of(whole)?.unwrap_or_default();
        for (mut place, part) in places.into_iter().zip(returned.f_split_with_sizes(self.sent_counts(), 0)?) {
            place.f_copy_(&part)?;
        }
        Ok(())
    }

    /// Runs this rank's `experts` on their `rows`. Without any it computes nothing, and has no tape.
    fn compute(
        &self,
        compute: Compute,
        weights: &Weights,
        rows: Tensor,
        record: bool,
        experts: impl Fn(&mut Graph, &Value, &ExpertRows) -> Result<Value>,
    ) -> Result<(Tensor, Option<Tape>)> {
        if rows.numel() == 0 {
            return Ok((rows, None));
        }
        let (outputs, tape) = Graph::run(compute, weights, &[rows], record, |graph, inputs| {
            Ok(StageOutputs::Hidden(vec![experts(graph, &inputs[0], &self.by_expert)?]))
        })?;
        Ok((outputs.into_hidden()?.remove(0), tape))
    }
}

/// The rows that every rank has for every expert.
struct RowTable<'counts> {
    /// For each sender, the sorted row after each expert's last.
    ends: Vec<&'counts [i64]>,
}

/// The rows that one sender has for one expert.
struct Block {
    sender: usize,
    expert: usize,
    rows: i64,
}

impl RowTable<'_> {
    fn experts_of(&self, rank: usize) -> Range<usize> {
        even_part(self.ends[0].len(), self.ends.len(), rank)
    }

    /// Returns the first sorted row that `sender` has for `expert`.
    fn start(&self, sender: usize, expert: usize) -> i64 {
        expert.checked_sub(1).map_or(0, |before| self.ends[sender][before])
    }

    fn rows_for(&self, rank: usize) -> i64 {
        self.blocks(rank, 0..i64::MAX).map(|block| block.rows).sum()
    }

    /// Orders all rows for the experts of `rank` by expert and then by sender, and yields each block's part of those in `window`.
    fn blocks(&self, rank: usize, window: Range<i64>) -> impl Iterator<Item = Block> {
        let pairs =
            self.experts_of(rank).flat_map(|expert| (0..self.ends.len()).map(move |sender| (expert, sender)));
        let mut end = 0;
        pairs.map(move |(expert, sender)| {
            let start = end;
            end += self.ends[sender][expert] - self.start(sender, expert);
            Block { sender, expert, rows: (end.min(window.end) - start.max(window.start)).max(0) }
        })
    }
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind};

    use super::*;
    use crate::testing::{TestDevice, on_ranks_of};

    #[test]
    fn a_rank_that_all_tokens_choose_gets_them_in_bounded_rounds_and_in_the_order_of_its_experts() {
        on_ranks_of(TestDevice::Cpu, &[4], |world, _| {
            let group = Rc::new(world.new_group(Device::Cpu).unwrap());
            // Rank 1 owns the experts 2 and 3. A row holds its expert and its sender.
            let sizes = vec![0, 0, 10 * (1 + world.rank() as i64), 90 - 10 * world.rank() as i64, 0, 0, 0];
            let row = |expert: usize| vec![[expert as f32, world.rank() as f32]; sizes[expert] as usize];
            let sorted = Tensor::from_slice([row(2), row(3)].concat().as_flattened()).view([100, 2]);
            let compute = Compute { tile_tokens: 8, ..Compute::PORTABLE };
            let rounds = Round::all(compute, &group, &ExpertRows::of_sizes(sizes.clone())).unwrap();

            let mut returned = None;
            let mut counts = Vec::new();
            for round in &rounds {
                let rows = round.to_experts(&sorted).unwrap();
                counts.push(rows.size()[0]);
                let sizes = round.by_expert.sizes(&Weights::default()).unwrap().to_vec();
                for (expert, rows) in round.by_expert.experts.clone().zip(rows.split_with_sizes(sizes, 0)) {
                    assert!(rows.select(1, 0).equal(&Tensor::full(
                        [rows.size()[0]],
                        expert as f64,
                        (Kind::Float, Device::Cpu)
                    )));
                }
                round.to_tokens(&(rows * 2), &mut returned, &sorted).unwrap();
            }
            assert_eq!(counts, if world.rank() == 1 { [125, 125, 125, 25] } else { [0; 4] });
            assert!(returned.unwrap().equal(&(sorted * 2)));
        });
    }
}
