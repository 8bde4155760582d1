//! Statistics of rewards. As in TRL, they leave out NaN, which stands for a reward that does not apply.

/// Returns the mean. The mean of equal values is exactly that value, so their deviation is exactly 0.
pub(crate) fn mean(values: &[f64]) -> f64 {
    let first = known(values).next().unwrap_or_default();
    first + known(values).map(|value| value - first).sum::<f64>() / known(values).count() as f64
}

/// Returns the sample standard deviation, which is 0 for a single value.
pub(crate) fn std_dev(values: &[f64]) -> f64 {
    let mean = mean(values);
    let squares: f64 = known(values).map(|value| (value - mean).powi(2)).sum();
    (squares / (known(values).count().max(2) - 1) as f64).sqrt()
}

fn known(values: &[f64]) -> impl Iterator<Item = f64> {
    values.iter().copied().filter(|value| !value.is_nan())
}
