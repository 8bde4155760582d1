//! Lays out a line chart: its axes, its ticks and the positions of its points. page.html draws it as SVG.

use serde::Serialize;

/// The plot's width and height in SVG units. page.html assumes this size.
const WIDTH: f64 = 300.0;
const HEIGHT: f64 = 140.0;
/// A longer curve is downsampled to this many points, by averaging consecutive ones.
const MAX_POINTS: usize = 300;

/// A step and a metric's value. Inside a [`Chart`], it is their position in the plot instead.
#[derive(Debug, Serialize)]
pub(super) struct Point {
    pub x: f64,
    pub y: f64,
}

/// One curve: a metric of one run, in training or on held-out data.
#[derive(Serialize)]
pub(super) struct Series {
    /// The index of the run, which picks the curve's colour.
    pub run: usize,
    pub held_out: bool,
    pub points: Vec<Point>,
}

#[derive(Serialize)]
struct Tick {
    label: String,
    position: f64,
}

#[derive(Serialize)]
pub(super) struct Chart {
    title: String,
    series: Vec<Series>,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
}

impl Chart {
    /// Lays out the curves on shared axes. Returns `None` if none of them has a point.
    pub fn new(title: &str, mut series: Vec<Series>) -> Option<Self> {
        series.retain(|series| !series.points.is_empty());
        for Series { points, .. } in &mut series {
            *points = points.chunks(points.len().div_ceil(MAX_POINTS)).map(mean).collect();
        }

        let points = || series.iter().flat_map(|series| &series.points);
        let last_step = points().map(|point| point.x).reduce(f64::max)?;
        let lowest = points().map(|point| point.y).reduce(f64::min)?;
        let highest = points().map(|point| point.y).reduce(f64::max)?;
        let x_axis = Axis::new(0.0, last_step, 1.0);
        let y_axis = Axis::new(lowest, highest, 0.0);

        // Positions are rounded to one decimal to keep the page small. In SVG, y grows downwards.
        let x_position = |step: f64| (10.0 * WIDTH * x_axis.fraction(step)).round() / 10.0;
        let y_position = |value: f64| (10.0 * HEIGHT * (1.0 - y_axis.fraction(value))).round() / 10.0;
        for point in series.iter_mut().flat_map(|series| &mut series.points) {
            *point = Point { x: x_position(point.x), y: y_position(point.y) };
        }
        Some(Self {
            title: title.into(),
            series,
            x_ticks: x_axis.ticks(x_position),
            y_ticks: y_axis.ticks(y_position),
        })
    }
}

fn mean(points: &[Point]) -> Point {
    let count = points.len() as f64;
    Point {
        x: points.iter().map(|point| point.x).sum::<f64>() / count,
        y: points.iter().map(|point| point.y).sum::<f64>() / count,
    }
}

/// An axis that begins and ends at multiples of a round interval, with a tick at every multiple.
struct Axis {
    /// The value of the first tick, divided by `interval`.
    first: f64,
    intervals: usize,
    interval: f64,
}

impl Axis {
    /// Covers `min` to `max` with about five intervals of 1, 2 or 5 times a power of ten.
    fn new(min: f64, max: f64, min_interval: f64) -> Self {
        // A flat curve has no range of its own, so its magnitude sets the scale.
        let span = if max - min > 1e-6 * max.abs() {
            max - min
        } else if max == 0.0 {
            1.0
        } else {
            max.abs()
        };
        let power = 10_f64.powf((span / 5.0).log10().floor());
        let candidates = [1.0, 2.0, 5.0].map(|digit| digit * power);
        let round_interval = candidates.into_iter().find(|interval| span / interval <= 5.0);
        let interval = round_interval.unwrap_or(10.0 * power).max(min_interval);

        let first = (min / interval).floor();
        let last = (max / interval - 1e-9).ceil();
        Self { first, intervals: ((last - first) as usize).clamp(1, 10), interval }
    }

    /// Returns how far along the axis `value` lies, from 0 to 1.
    fn fraction(&self, value: f64) -> f64 {
        (value / self.interval - self.first) / self.intervals as f64
    }

    fn ticks(&self, position_of: impl Fn(f64) -> f64) -> Vec<Tick> {
        let values = (0..=self.intervals).map(|index| (self.first + index as f64) * self.interval);
        values.map(|value| Tick { label: self.label(value), position: position_of(value) }).collect()
    }

    /// Formats a tick with as many decimals as the interval needs, or in scientific notation if that would be long.
    fn label(&self, value: f64) -> String {
        let decimals = -self.interval.log10().floor();
        if value == 0.0 {
            "0".into()
        } else if (-5.0..=4.0).contains(&decimals) {
            format!("{value:.*}", decimals.max(0.0) as usize)
        } else {
            format!("{:e}", value as f32)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_point_lies_in_the_plot_between_round_ticks() {
        let chart = |values: &[f64]| {
            let points =
                (1..).zip(values).map(|(step, &value)| Point { x: f64::from(step), y: value }).collect();
            Chart::new("", vec![Series { run: 0, held_out: false, points }])
        };
        let labels = |values: &[f64]| {
            chart(values).unwrap().y_ticks.into_iter().map(|tick| tick.label).collect::<Vec<_>>()
        };
        assert_eq!(labels(&[0.69, 0.12]), ["0", "0.2", "0.4", "0.6", "0.8"]);
        assert_eq!(labels(&[1.4e-6, 1e-7]), ["0", "5e-7", "1e-6", "1.5e-6"]);

        let is_in_plot =
            |point: &Point| (0.0..=WIDTH).contains(&point.x) && (0.0..=HEIGHT).contains(&point.y);
        for values in [&[0.0][..], &[-3.0, -3.0], &[1e30, -1e-30], &[1e-5; 5000], &[7.0, 7.0 + 1e-12]] {
            let points = chart(values).unwrap().series.remove(0).points;
            assert!(points.len() <= MAX_POINTS);
            assert!(points.iter().all(is_in_plot), "{points:?}");
        }
        assert!(chart(&[]).is_none());
    }
}
