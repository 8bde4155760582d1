//! The shape of an attention layer's heads, which all attention kernels share.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub query: i64,
    pub key_value: i64,
    pub width: i64,
    /// Of the scores.
    pub scale: f64,
    /// The most tokens that a query sees, itself included.
    pub window: Option<usize>,
}

impl Heads {
    pub fn new(query: i64, key_value: i64, width: i64) -> Self {
        Self { query, key_value, width, scale: (width as f64).sqrt().recip(), window: None }
    }
}
