//! 95% confidence intervals for the difference between two models that were measured on the same rows.
//!
//! Rows and samples that share a prompt are not independent, so the prompt is the unit of every interval.

use std::collections::BTreeMap;

use serde::Serialize;

const NORMAL_QUANTILE: f64 = 1.959_964;
/// The 97.5% quantiles of Student's t with 1 to 4 degrees of freedom, where the series of `t_quantile` is too rough.
const T_QUANTILES: [f64; 4] = [12.706, 4.303, 3.182, 2.776];

/// Two models' weighted means of one measure, as sums for each prompt.
#[derive(Default)]
pub(super) struct Paired(BTreeMap<u64, Sums>);

#[derive(Clone, Copy, Default)]
struct Sums {
    before: f64,
    after: f64,
    weight: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Difference {
    pub before: f64,
    pub after: f64,
    pub difference: f64,
    /// One prompt alone gives no interval.
    pub interval: Option<[f64; 2]>,
}

impl Paired {
    /// Adds a value of each model, unless either is NaN, which stands for a measure that does not apply.
    pub fn add(&mut self, prompt: u64, before: f64, after: f64) {
        self.add_weighted(prompt, before, after, 1.0);
    }

    /// Does as `add` for values that count `weight` times, such as means over so many tokens.
    pub fn add_weighted(&mut self, prompt: u64, before: f64, after: f64, weight: f64) {
        if !before.is_nan() && !after.is_nan() && weight > 0.0 {
            let sums = self.0.entry(prompt).or_default();
            *sums = Sums {
                before: sums.before + weight * before,
                after: sums.after + weight * after,
                weight: sums.weight + weight,
            };
        }
    }

    /// Returns the difference of the means with Student's interval, or `None` if nothing was added.
    pub fn difference(&self) -> Option<Difference> {
        self.with_imagined(&[])
    }

    /// Does as `difference` for values that lie between 0 and 1, whose difference therefore lies within `bounds`.
    ///
    /// If nearly all prompts agree, their variance says too little. So, as in Agresti and Min (2005), the interval also counts half
    /// a prompt at each bound, and one with no difference.
    pub fn difference_of_shares(&self, bounds: [f64; 2]) -> Option<Difference> {
        let mut found = self.with_imagined(&[(bounds[0], 0.5), (0.0, 1.0), (bounds[1], 0.5)])?;
        let [least, most] = bounds;
        found.interval = found
            .interval
            .map(|[low, high]| [low.min(found.difference).max(least), high.max(found.difference).min(most)]);
        Some(found)
    }

    /// `imagined` has further differences for the interval, each with the number of prompts that it counts as.
    fn with_imagined(&self, imagined: &[(f64, f64)]) -> Option<Difference> {
        let prompts = self.0.len();
        let total = |part: fn(&Sums) -> f64| self.0.values().map(part).sum::<f64>();
        let weight = Some(total(|sums| sums.weight)).filter(|&weight| weight > 0.0)?;
        let [before, after] = [total(|sums| sums.before) / weight, total(|sums| sums.after) / weight];

        // Each point is a prompt's difference, its weight over the mean weight, and the number of prompts that it stands for.
        let real = self
            .0
            .values()
            .map(|own| ((own.after - own.before) / own.weight, own.weight / weight * prompts as f64, 1.0));
        let points: Vec<_> =
            real.chain(imagined.iter().map(|&(difference, count)| (difference, 1.0, count))).collect();
        let count: f64 = points.iter().map(|&(_, _, count)| count).sum();
        let centre =
            points.iter().map(|&(difference, weight, count)| difference * weight * count).sum::<f64>()
                / count;
        let squares: f64 = points
            .iter()
            .map(|&(difference, weight, count)| count * (weight * (difference - centre)).powi(2))
            .sum();
        let mut interval = None;
        if prompts > 1 {
            let margin = t_quantile(prompts - 1) * (squares / (count - 1.0) / count).sqrt();
            interval = Some([centre - margin, centre + margin]);
        }
        Some(Difference { before, after, difference: after - before, interval })
    }
}

impl Difference {
    pub fn has_risen(&self) -> bool {
        self.interval.is_some_and(|[low, _]| low > 0.0)
    }

    pub fn has_fallen(&self) -> bool {
        self.interval.is_some_and(|[_, high]| high < 0.0)
    }
}

/// Returns the 97.5% quantile of Student's t, by Fisher's series in the inverse of the degrees of freedom.
fn t_quantile(degrees: usize) -> f64 {
    let (normal, inverse) = (NORMAL_QUANTILE, 1.0 / degrees as f64);
    let terms = [
        (normal.powi(3) + normal) / 4.0,
        (5.0 * normal.powi(5) + 16.0 * normal.powi(3) + 3.0 * normal) / 96.0,
        (3.0 * normal.powi(7) + 19.0 * normal.powi(5) + 17.0 * normal.powi(3) - 15.0 * normal) / 384.0,
    ];
    let series = normal + terms.iter().rfold(0.0, |higher, term| (term + higher) * inverse);
    T_QUANTILES.get(degrees - 1).copied().unwrap_or(series)
}

/// Returns the first score's share of a win against the second: 1, 0, or 0.5 for a tie. It is NaN if either is.
pub(super) fn share_of_win(score: f64, other: f64) -> f64 {
    score.partial_cmp(&other).map_or(f64::NAN, |order| 0.5 + 0.5 * f64::from(order as i8))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::random;

    const TRIALS: u64 = 4000;

    struct Dice(u64, u64);

    impl Dice {
        fn uniform(&mut self) -> f64 {
            self.1 += 1;
            f64::from(random::uniform(self.0, self.1))
        }

        fn normal(&mut self) -> f64 {
            (-2.0 * (1.0 - self.uniform()).ln()).sqrt() * (std::f64::consts::TAU * self.uniform()).cos()
        }

        fn chance(&mut self, probability: f64) -> f64 {
            f64::from(self.uniform() < probability)
        }
    }

    type AddPrompt = fn(&mut Paired, u64, &mut Dice);

    #[test]
    fn the_intervals_cover_the_truth_in_95_of_100_simulations() {
        let cases: [(&str, f64, Option<[f64; 2]>, AddPrompt); 7] = [
            ("a win rate", 0.15, Some([-0.5, 0.5]), |all, prompt, dice| {
                all.add(prompt, 0.5, dice.chance(0.65))
            }),
            ("a win rate with ties", 0.1, Some([-0.5, 0.5]), |all, prompt, dice| {
                all.add(prompt, 0.5, share_of_win(dice.chance(0.6), dice.chance(0.4)));
            }),
            (
                "an accuracy with three alike rows for a prompt",
                0.0,
                Some([-0.5, 0.5]),
                |all, prompt, dice| {
                    let own = dice.uniform();
                    (0..3).for_each(|_| all.add(prompt, 0.5, dice.chance(own)));
                },
            ),
            ("the share that stops", 0.2, Some([-1.0, 1.0]), |all, prompt, dice| {
                let ease = 0.7 * dice.uniform();
                all.add(prompt, dice.chance(ease), dice.chance(ease + 0.2));
            }),
            ("a reward", 0.3, None, |all, prompt, dice| {
                let (ease, gain) = (5.0 * dice.normal(), 0.3 + dice.normal());
                (0..4).for_each(|_| all.add(prompt, ease + dice.normal(), ease + gain + dice.normal()));
            }),
            ("a skewed length", 0.2 * 0.5_f64.exp().sqrt(), None, |all, prompt, dice| {
                let usual = (0.5 * dice.normal()).exp();
                all.add(
                    prompt,
                    usual * (0.5 * dice.normal()).exp(),
                    1.2 * usual * (0.5 * dice.normal()).exp(),
                );
            }),
            ("a loss for each token", -0.1, None, |all, prompt, dice| {
                let (tokens, loss) = (1.0 + 200.0 * dice.uniform(), 2.0 + dice.normal());
                all.add_weighted(prompt, loss, loss - 0.1 + 0.3 * dice.normal(), tokens);
            }),
        ];
        for (name, truth, bounds, add_prompt) in cases {
            for prompts in [30, 100, 400] {
                let covers = |&trial: &u64| {
                    let (mut all, mut dice) = (Paired::default(), Dice(random::bits(prompts, trial), 0));
                    (0..prompts).for_each(|prompt| add_prompt(&mut all, prompt, &mut dice));
                    let found =
                        bounds.map_or_else(|| all.difference(), |bounds| all.difference_of_shares(bounds));
                    found.unwrap().interval.is_some_and(|[low, high]| low <= truth && truth <= high)
                };
                let coverage = (0..TRIALS).filter(covers).count() as f64 / TRIALS as f64;
                println!("{name}, {prompts} prompts: {coverage}");
                assert!((0.93..=0.97).contains(&coverage), "{name}, {prompts} prompts: {coverage}");
            }
        }
    }

    #[test]
    fn a_few_wins_in_a_row_prove_nothing() {
        let after_wins = |wins: u64| {
            let mut all = Paired::default();
            (0..wins).for_each(|prompt| all.add(prompt, 0.5, 1.0));
            all.difference_of_shares([-0.5, 0.5]).unwrap().has_risen()
        };
        assert_eq!([1, 2, 3, 8].map(after_wins), [false, false, false, true]);
    }

    #[test]
    fn the_quantiles_are_students() {
        for (degrees, quantile) in [(1, 12.706), (5, 2.571), (10, 2.228), (30, 2.042), (1000, 1.962)] {
            assert!((t_quantile(degrees) - quantile).abs() < 0.004, "{degrees}: {}", t_quantile(degrees));
        }
    }
}
