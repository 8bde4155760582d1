//! Moves the values at a shared pack's targets between the ranks that compute them and the first rank of their group.
//!
//! A loss needs all of a sequence's log-probs, and may call the user's code. So only the first rank computes it, from the same values as if
//! it had had the pack to itself, and then returns to each rank the gradient of that rank's targets.

use std::rc::Rc;

use tch::Tensor;

use crate::distributed::ProcessGroup;
use crate::error::Result;
use crate::ops::Permutation;
use crate::pack::PackSplit;

pub(super) struct SharedTargets {
    group: Rc<ProcessGroup>,
    /// The number of targets that this rank sends to each rank in `gather`.
    sent: Vec<i64>,
    /// The number of targets that it receives from each.
    received: Vec<i64>,
    /// This sorts the whole pack's targets by their rank.
    order: Permutation,
}

impl SharedTargets {
    pub fn new(group: Rc<ProcessGroup>, split: &PackSplit) -> Result<Self> {
        let mut sent = vec![0; group.size];
        sent[0] = split.targets_by_rank[group.rank].len() as i64;
        let received: Vec<_> =
            split.targets_by_rank.iter().map(|own| if group.rank == 0 { &own[..] } else { &[] }).collect();
        let order: Vec<_> = received.concat().into_iter().map(i64::from).collect();
        let received = received.iter().map(|own| own.len() as i64).collect();
        Ok(Self { sent, received, order: Permutation::new(order, group.device)?, group })
    }

    /// Collective. Returns the values of all targets on the first rank, and none on the others.
    pub fn gather(&self, own: &Tensor) -> Result<Tensor> {
        let by_rank =
            self.group.all_to_all(&own.f_narrow(0, 0, self.sent[0])?, &self.sent, &self.received)?;
        self.order.undo(&by_rank)
    }

    /// Collective. Undoes `gather`. A rank without targets gets zeros for the placeholder that it scores.
    pub fn scatter(&self, all: &Tensor) -> Result<Tensor> {
        let own = self.group.all_to_all(&self.order.apply(all)?, &self.received, &self.sent)?;
        if self.sent[0] > 0 {
            return Ok(own);
        }
        let mut shape = own.size();
        shape[0] = 1;
        Ok(Tensor::f_zeros(shape, (own.f_kind()?, own.device()))?)
    }
}
