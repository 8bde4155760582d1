//! A line chart's geometry. The page draws it.

use serde::Serialize;

/// The plot's width and height, in the page's units.
const SIZE: [f64; 2] = [300.0, 140.0];
/// A longer curve is drawn through the means of runs of its points.
const MAX_POINTS: usize = 300;

#[derive(Serialize)]
pub(super) struct Series {
    pub run: usize,
    pub held_out: bool,
    /// Steps and values, and in a chart their places.
    pub points: Vec<[f64; 2]>,
}

#[derive(Serialize)]
pub(super) struct Chart {
    title: &'static str,
    series: Vec<Series>,
    /// For each axis, its labels and their places.
    ticks: [Vec<(String, f64)>; 2],
}

impl Chart {
    /// `None` if there is nothing to show.
    pub fn new(title: &'static str, mut series: Vec<Series>) -> Option<Self> {
        series.retain(|series| !series.points.is_empty());
        for Series { points, .. } in &mut series {
            let mean = |run: &[[f64; 2]]| {
                [0, 1].map(|axis| run.iter().map(|point| point[axis]).sum::<f64>() / run.len() as f64)
            };
            *points = points.chunks(points.len().div_ceil(MAX_POINTS)).map(mean).collect();
        }
        let values =
            |axis: usize| series.iter().flat_map(|series| &series.points).map(move |point| point[axis]);
        let steps = Axis::new(0.0, values(0).reduce(f64::max)?, 1.0);
        let axes = [steps, Axis::new(values(1).reduce(f64::min)?, values(1).reduce(f64::max)?, 0.0)];
        let place = |axis: usize, value: f64| {
            let fraction = axes[axis].fraction(value);
            (10.0 * SIZE[axis] * if axis == 0 { fraction } else { 1.0 - fraction }).round() / 10.0
        };
        for point in series.iter_mut().flat_map(|series| &mut series.points) {
            *point = [0, 1].map(|axis| place(axis, point[axis]));
        }
        let ticks =
            [0, 1].map(|axis| axes[axis].ticks().map(|(label, value)| (label, place(axis, value))).collect());
        Some(Self { title, series, ticks })
    }
}

/// From one multiple of a round interval to another.
struct Axis {
    first: f64,
    intervals: usize,
    interval: f64,
}

impl Axis {
    fn new(min: f64, max: f64, shortest_interval: f64) -> Self {
        let span = if max - min > 1e-6 * max.abs() {
            max - min
        } else if max == 0.0 {
            1.0
        } else {
            max.abs()
        };
        let power = 10_f64.powf((span / 5.0).log10().floor());
        let round =
            [1.0, 2.0, 5.0].map(|digit| digit * power).into_iter().find(|interval| span / interval <= 5.0);
        let interval = round.unwrap_or(10.0 * power).max(shortest_interval);
        let first = (min / interval).floor();
        Self { first, intervals: (((max / interval - 1e-9).ceil() - first) as usize).clamp(1, 10), interval }
    }

    fn fraction(&self, value: f64) -> f64 {
        (value / self.interval - self.first) / self.intervals as f64
    }

    fn ticks(&self) -> impl Iterator<Item = (String, f64)> {
        (0..=self.intervals).map(|index| {
            let value = (self.first + index as f64) * self.interval;
            let label = match -self.interval.log10().floor() {
                _ if value == 0.0 => "0".into(),
                decimals @ -5.0..=4.0 => format!("{value:.*}", decimals.max(0.0) as usize),
                _ => format!("{:e}", value as f32),
            };
            (label, value)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_point_lies_in_the_plot_between_round_ticks() {
        let chart = |values: &[f64]| {
            let points = (1..).zip(values).map(|(step, &value)| [f64::from(step), value]).collect();
            Chart::new("", vec![Series { run: 0, held_out: false, points }])
        };
        let labels = |values: &[f64]| {
            chart(values).unwrap().ticks[1].iter().map(|tick| tick.0.clone()).collect::<Vec<_>>()
        };
        assert_eq!(labels(&[0.69, 0.12]), ["0", "0.2", "0.4", "0.6", "0.8"]);
        assert_eq!(labels(&[1.4e-6, 1e-7]), ["0", "5e-7", "1e-6", "1.5e-6"]);
        for values in [&[0.0][..], &[-3.0, -3.0], &[1e30, -1e-30], &[1e-5; 5000], &[7.0, 7.0 + 1e-12]] {
            let points = chart(values).unwrap().series.remove(0).points;
            assert!(points.len() <= MAX_POINTS);
            assert!(
                points.iter().all(|point| (0..2).all(|axis| (0.0..=SIZE[axis]).contains(&point[axis]))),
                "{points:?}"
            );
        }
        assert!(chart(&[]).is_none());
    }
}
