//! Arithmetic on rows, written so that the compiler vectorises it within `Cpu::vectorized`.

use std::f32::consts::LOG2_E;

/// A sum is split into this many lanes, so that its order is the same for any vector width.
const LANES: usize = 16;
/// Below this exponent `exp` returns 0, which keeps later multiplications away from slow subnormal numbers.
const LEAST_EXPONENT: f32 = -50.0;
const GREATEST_EXPONENT: f32 = 88.0;

/// Returns `e^exponent` to within two units in the last place. NaN stays NaN.
#[inline(always)]
pub(super) fn exp(exponent: f32) -> f32 {
    // Adding `ROUNDER` rounds to an integer, which then sits in the lowest bits of the mantissa.
    const ROUNDER: f32 = (3 << 22) as f32;
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = if exponent > GREATEST_EXPONENT { GREATEST_EXPONENT } else { exponent };
    let shifted = bounded.mul_add(LOG2_E, ROUNDER);
    let halvings = ROUNDER - shifted;
    let rest = halvings.mul_add(LN_2_PARTS[1], halvings.mul_add(LN_2_PARTS[0], bounded));
    let mut series: f32 = 1.0 / 5040.0;
    for factor in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, factor);
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if exponent < LEAST_EXPONENT { 0.0 } else { series * power }
}

#[inline(always)]
pub(super) fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + exp(-value))
}

/// Reduces the element pairs of two equally long rows with `step`, in separate lanes that `join` then combines.
#[inline(always)]
fn fold<A: Copy, B: Copy>(
    one: &[A],
    other: &[B],
    start: f32,
    step: impl Fn(f32, A, B) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [start; LANES];
    let (left_chunks, left_rest) = one.as_chunks::<LANES>();
    let (right_chunks, right_rest) = other.as_chunks::<LANES>();
    for (one, other) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANES {
            lanes[lane] = step(lanes[lane], one[lane], other[lane]);
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    let mut result = lanes[0];
    for (&one, &other) in left_rest.iter().zip(right_rest) {
        result = step(result, one, other);
    }
    result
}

#[inline(always)]
pub(super) fn dot(one: &[f32], other: &[f32]) -> f32 {
    fold(
        one,
        other,
        0.0,
        #[inline(always)]
        |sum, one: f32, other| one.mul_add(other, sum),
        #[inline(always)]
        |one, other| one + other,
    )
}

/// Replaces each value with `exp(value - largest)`, and returns the largest value and the sum of the results.
#[inline(always)]
pub(super) fn exponentiate(values: &mut [f32]) -> (f32, f32) {
    #[inline(always)]
    fn larger(one: f32, other: f32) -> f32 {
        if other > one { other } else { one }
    }
    let largest = fold(
        values,
        values,
        f32::NEG_INFINITY,
        #[inline(always)]
        |most, value, _| larger(most, value),
        larger,
    );
    for value in values.iter_mut() {
        *value = exp(*value - largest);
    }
    (
        largest,
        fold(
            values,
            values,
            0.0,
            #[inline(always)]
            |sum, value, _| sum + value,
            #[inline(always)]
            |one, other| one + other,
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_standard_library_without_bias() {
        let errors = (-500_000..880_000)
            .map(|step| step as f32 * 1e-4)
            .map(|value| f64::from(exp(value)) / f64::from(value).exp() - 1.0);
        assert!(
            errors.clone().all(|error| error.abs() < 2.4e-7) && (errors.sum::<f64>() / 1.38e6).abs() < 5e-9
        );
        assert!(exp(f32::NAN).is_nan() && exp(f32::NEG_INFINITY) == 0.0 && exp(0.0) == 1.0);
        assert!(sigmoid(-1e4) < 1e-37 && sigmoid(1e4) == 1.0);
    }
}
