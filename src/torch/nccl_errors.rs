//! Finds the cause in an error of NCCL, and names its remedy.
//!
//! libtorch words such an error in several lines. The first only says that NCCL has failed, and the cause follows
//! `Last error:`.

use crate::error::Error;

const SHARED_MEMORY: &str = "NCCL needs more room in /dev/shm. Start the container with --shm-size=1g or --ipc=host, or set \
    NCCL_SHM_DISABLE=1";
const INTERFACE: &str = "Set NCCL_SOCKET_IFNAME to a network interface over which all machines reach each other, as \
    `ip address` lists them";
const ONE_GPU_EACH: &str = "Each rank needs a GPU of its own. Start one task for each GPU, and check CUDA_VISIBLE_DEVICES and \
    LOCAL_RANK";
const MORE_DETAIL: &str = "Set NCCL_DEBUG=INFO for NCCL's own log";

/// Phrases of NCCL's causes, each with its remedy.
const REMEDIES: [(&str, &str); 7] = [
    ("shared memory", SHARED_MEMORY),
    ("no socket interface", INTERFACE),
    ("no interface found", INTERFACE),
    ("socketStartConnect", INTERFACE),
    ("socketPollConnect", INTERFACE),
    ("No route to host", INTERFACE),
    ("Duplicate GPU detected", ONE_GPU_EACH),
];

/// Returns the error for a message that comes from NCCL, or `None` for any other message.
pub(super) fn explain(message: &str) -> Option<Error> {
    let (summary, after) = message.split_once("Last error:").filter(|_| message.contains("NCCL"))?;
    let is_cause = |line: &&str| !line.is_empty() && !line.starts_with("Exception raised from");
    let last_error =
        after.lines().map(str::trim).take_while(|line| !line.starts_with("frame #")).find(is_cause);
    // Without a cause of its own, NCCL's class of error is all that there is.
    let cause = last_error.or(summary.lines().map(str::trim).rfind(is_cause))?.trim_end_matches('.');
    Some(match REMEDIES.iter().find(|(phrase, _)| cause.contains(phrase)) {
        Some((_, remedy)) => Error::Failure(format!("NCCL failed: {cause}. {remedy}")),
        None if summary.contains("ncclRemoteError") => {
            Error::Link(format!("lost contact with another rank: {cause}"))
        }
        None => Error::Failure(format!("NCCL failed: {cause}. {MORE_DETAIL}")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_has_gone_is_lost_contact_and_an_empty_cause_shows_the_class() {
        let error = |class: &str, cause: &str| {
            let trace = "Exception raised from create at NCCLUtils.cpp:94\nframe #0: c10::Error";
            explain(&format!("NCCL error in: NCCLUtils.cpp:94\n{class}\nLast error:\n{cause}\n{trace}"))
                .unwrap()
        };
        let gone =
            error("ncclRemoteError: A call failed", "socketProgress: Connection closed by remote peer");
        assert!(matches!(gone, Error::Link(text) if text.ends_with("closed by remote peer")));
        let unknown = error("ncclInternalError: Internal check failed.", "").to_string();
        assert!(unknown.contains("Internal check failed") && unknown.contains("NCCL_DEBUG"), "{unknown}");
    }
}
