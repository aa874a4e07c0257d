//! Sums, means, moments and regressions of floats, from exact sums of their powers and products.
//!
//! For the arguments y and x, the sums are those of y, y², x, x² and xy, as far as a statistic needs
//! them. For `skewness` the third is that of y³.

use arrow::array::Float64Array;
use thence_kernels::exact::{Dyadic, ExactColumn};
use thence_kernels::sliding::{Comoments, Moments};

use crate::accumulators::{Dispersion, of_pairs};

/// How many sums the statistic called `name` is made of, if it is one of these.
pub fn count_sums(name: &str) -> Option<usize> {
    match name {
        "sum" | "avg" => Some(1),
        "skewness" => Some(3),
        "regr_avgx" | "regr_avgy" => Some(5),
        _ => Dispersion::named(name).map(|_| 2).or(of_pairs(name).map(|_| 5)),
    }
}

/// Computes a statistic for each row of `sums`, which has that row's count of values behind it.
pub fn finish(name: &str, counts: &[i64], sums: &[ExactColumn]) -> Float64Array {
    let each = |value: &dyn Fn(usize, i64) -> Option<f64>| -> Float64Array {
        let value = |(row, &count)| if count == 0 { None } else { value(row, count) };
        counts.iter().enumerate().map(value).collect()
    };
    let mean = |sum: usize, row: usize, count: i64| sums[sum].float(row) / count as f64;
    // The sum of products about the means, from the sums of x, of y and of their products.
    let spread = |[x, y, products]: [usize; 3], row: usize, count: i64| {
        let exact = || {
            let crossed = sums[x].get(row)?.times(&sums[y].get(row)?);
            Some(sums[products].get(row)?.times(&count.into()).minus(crossed))
        };
        let spread = exact().map_or(f64::NAN, |spread| spread.float() / count as f64);
        if spread.is_finite() { spread } else { f64::NAN }
    };
    match (name, Dispersion::named(name), of_pairs(name)) {
        ("sum", ..) => {
            let totals = (0..counts.len()).map(|row| sums[0].float(row)).collect();
            Float64Array::new(totals, Some(counts.iter().map(|&count| count > 0).collect()))
        }
        ("avg" | "regr_avgy", ..) => each(&|row, count| Some(mean(0, row, count))),
        ("regr_avgx", ..) => each(&|row, count| Some(mean(2, row, count))),
        ("skewness", ..) => each(&|row, count| {
            let cubes = cubes_about_mean(sums, row, count).unwrap_or(f64::NAN);
            Moments::about_mean(count as f64, 0.0, spread([0, 0, 1], row, count), cubes).skewness()
        }),
        (_, Some(dispersion), _) => {
            each(&|row, count| dispersion.of(count as u64, spread([0, 0, 1], row, count)))
        }
        (.., Some(formula)) => each(&|row, count| {
            formula(Comoments {
                count: count as f64,
                pivots: [2, 0].map(|sum| mean(sum, row, count)),
                sums: [0.0; 2],
                squares: [[2, 2, 3], [0, 0, 1]].map(|columns| spread(columns, row, count)),
                products: spread([2, 0, 4], row, count),
            })
        }),
        _ => unreachable!("{name} is not made of sums"),
    }
}

/// The sum of cubes about the mean, from the sums of the first three powers.
fn cubes_about_mean(sums: &[ExactColumn], row: usize, count: i64) -> Option<f64> {
    let [first, second, third] = [sums[0].get(row)?, sums[1].get(row)?, sums[2].get(row)?];
    let n = Dyadic::from(count);
    let scaled = (third.times(&n).times(&n))
        .minus(first.times(&second).times(&n).times(&3.into()))
        .plus(first.times(&first).times(&first).times(&2.into()));
    Some(scaled.float() / (count as f64).powi(2))
}
