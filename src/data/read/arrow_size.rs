//! Refuses an Arrow IPC file whose compressed buffers expand beyond the limit, before any of them is decoded.

use std::io;

use arrow_ipc::{RecordBatch, root_as_message};

use super::file::check_expansion;
use crate::storage::WatchedFile;

/// Each message begins with these bytes, and then the length of its header.
const CONTINUATION: [u8; 4] = [0xff; 4];

/// The messages begin at `offset`. A damaged one ends the check, and is reported when the file is read.
pub(super) fn check_arrow_expansion(file: &WatchedFile, mut offset: u64) -> io::Result<()> {
    let file_size = file.size()?;
    let read = |offset: u64, length: u64| {
        let mut bytes = vec![0; length.min(file_size.saturating_sub(offset)) as usize];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    };
    let mut expanded = 0_u64;
    while let Some(length) =
        read(offset, 8)?.strip_prefix(&CONTINUATION).and_then(|length| length.try_into().ok())
    {
        let header = read(offset + 8, u32::from_le_bytes(length).into())?;
        let Ok(message) = root_as_message(&header) else { break };
        let body = offset + 8 + header.len() as u64;
        let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
        let compressed = batch.filter(|batch| batch.compression().is_some());
        for buffer in compressed.as_ref().and_then(RecordBatch::buffers).into_iter().flatten() {
            // A compressed buffer begins with its expanded size, which is -1 if it is stored as it is.
            let prefix =
                read(body.saturating_add(buffer.offset() as u64), buffer.length().clamp(0, 8) as u64)?;
            expanded = expanded.saturating_add(prefix.try_into().map_or(0, i64::from_le_bytes).max(0) as u64);
        }
        check_expansion(file_size, expanded)?;
        offset = body.saturating_add(message.bodyLength() as u64);
    }
    Ok(())
}
