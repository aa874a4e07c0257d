//! The aggregates that DataFusion lacks: mode, skewness, the k least or greatest, and the
//! `arg_min` and `arg_max` of a frame.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{SortOptions, cast, concat, sort_to_indices, take};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int64Type};
use datafusion_common::{Result, ScalarValue, exec_err, plan_err};
use datafusion_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use foldhash::HashMap;
use thence_kernels::sliding::Moments;

use crate::external;
use crate::order::{comparable, normal, sort_form};

/// The names of `arg_min` and `arg_max` as window functions, which take no `ORDER BY` of their own.
pub const ARG_MIN: &str = "arg min";
pub const ARG_MAX: &str = "arg max";

/// The most values that `min(x, k)` keeps.
const MAX_KEPT: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum AggregateKind {
    Mode,
    Skewness,
    TopK { descending: bool },
    ArgExtreme { descending: bool },
}

/// One of this module's aggregates: its name, kind and signature.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Ours(&'static str, AggregateKind, Signature);

pub fn functions() -> impl Iterator<Item = AggregateUDF> {
    let [least, greatest] = [false, true].map(|descending| AggregateKind::TopK { descending });
    let all = [
        ("mode", AggregateKind::Mode),
        ("skewness", AggregateKind::Skewness),
        ("min_k", least),
        ("max_k", greatest),
        (ARG_MIN, AggregateKind::ArgExtreme { descending: false }),
        (ARG_MAX, AggregateKind::ArgExtreme { descending: true }),
    ];
    all.into_iter()
        .map(|(name, kind)| Ours(name, kind, Signature::user_defined(Volatility::Immutable)).into())
}

impl AggregateUDFImpl for Ours {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.2
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        match (self.1, given) {
            (AggregateKind::Mode, [_]) | (AggregateKind::ArgExtreme { .. }, [_, _]) => {
                Ok(given.to_vec())
            }
            (AggregateKind::Skewness, [x]) if x.is_numeric() || x.is_null() => {
                Ok(vec![DataType::Float64])
            }
            (AggregateKind::TopK { .. }, [x, k]) if k.is_integer() => {
                Ok(vec![x.clone(), DataType::Int64])
            }
            _ => plan_err!("{} does not take these arguments", self.0),
        }
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(match self.1 {
            AggregateKind::TopK { .. } => DataType::new_list(given[0].clone(), true),
            _ => given[0].clone(),
        })
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let values = DataType::new_list(arguments.input_fields[0].data_type().clone(), true);
        let types = match self.1 {
            AggregateKind::Mode => vec![values, DataType::new_list(DataType::Int64, true)],
            AggregateKind::Skewness => vec![DataType::Float64; 4],
            AggregateKind::TopK { .. } => vec![values, DataType::Int64],
            AggregateKind::ArgExtreme { .. } => {
                arguments.input_fields.iter().map(|field| field.data_type().clone()).collect()
            }
        };
        let field = |(index, data_type)| {
            Arc::new(Field::new(format!("{}[{index}]", arguments.name), data_type, true))
        };
        Ok(types.into_iter().enumerate().map(field).collect())
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if arguments.is_distinct || !arguments.order_bys.is_empty() {
            return plan_err!("{} takes no DISTINCT or ORDER BY", self.0);
        }
        let item = arguments.expr_fields[0].data_type().clone();
        Ok(match self.1 {
            AggregateKind::Mode => Box::new(Mode {
                item,
                counts: HashMap::default(),
                spellings: HashMap::default(),
                best: None,
                bytes: 0,
                seen: 0,
            }),
            AggregateKind::Skewness => Box::new(Skewness(Moments::EMPTY)),
            AggregateKind::TopK { descending } => {
                Box::new(TopK { item, descending, k: 0, kept: Vec::new() })
            }
            AggregateKind::ArgExtreme { descending } => {
                let nulls = arguments.expr_fields.iter().map(|field| field.data_type().try_into());
                Box::new(ArgExtreme { descending, best: nulls.collect::<Result<_>>()? })
            }
        })
    }
}

fn present(values: &dyn Array) -> impl Iterator<Item = Result<ScalarValue>> {
    let nulls = values.logical_nulls();
    let rows = (0..values.len())
        .filter(move |&row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)));
    rows.map(|row| ScalarValue::try_from_array(values, row))
}

fn list(values: &[ScalarValue], item: &DataType) -> ScalarValue {
    ScalarValue::List(ScalarValue::new_list(values, item, true))
}

/// A value's count and when it was first seen, in a form in which the mode's is the greatest.
type Standing = (i64, Reverse<usize>);

/// The accumulator of `mode`. Of values that are equally common, it gives the first to appear.
#[derive(Debug)]
struct Mode {
    item: DataType,
    /// Each value's count and when it was first seen, keyed by its [`normal`] form.
    counts: HashMap<ScalarValue, (i64, usize)>,
    /// Each value that was not spelled in its normal form, keyed by when it was first seen.
    spellings: HashMap<usize, ScalarValue>,
    /// The key of the commonest value, so that a running mode need not search for it.
    best: Option<(Standing, ScalarValue)>,
    bytes: usize,
    seen: usize,
}

impl Mode {
    fn add(&mut self, values: &ArrayRef, counts: impl Iterator<Item = i64>) -> Result<()> {
        let nulls = values.logical_nulls();
        let keys = normal(values);
        let is_present =
            |(row, _): &(usize, i64)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row));
        for (row, count) in (0..values.len()).zip(counts).filter(is_present) {
            self.seen += 1;
            let mut entry = match self.counts.entry(ScalarValue::try_from_array(&keys, row)?) {
                Entry::Occupied(entry) => entry,
                Entry::Vacant(entry) => {
                    let spelled = (!Arc::ptr_eq(values, &keys))
                        .then(|| ScalarValue::try_from_array(values, row));
                    let spelled = spelled.transpose()?.filter(|spelled| spelled != entry.key());
                    self.bytes += entry.key().size() - size_of::<ScalarValue>();
                    self.bytes += spelled.as_ref().map_or(0, ScalarValue::size);
                    self.spellings.extend(spelled.map(|spelled| (self.seen, spelled)));
                    entry.insert_entry((0, self.seen))
                }
            };
            entry.get_mut().0 += count;
            let standing = (entry.get().0, Reverse(entry.get().1));
            match &mut self.best {
                Some((best, _)) if best.1 == standing.1 => *best = standing,
                Some((best, _)) if *best > standing => {}
                best => *best = Some((standing, entry.key().clone())),
            }
        }
        Ok(())
    }
}

impl Accumulator for Mode {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&values[0], std::iter::repeat(1))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        match &self.best {
            Some(((_, Reverse(first)), key)) => {
                Ok(self.spellings.get(first).unwrap_or(key).clone())
            }
            None => ScalarValue::try_from(&self.item),
        }
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let mut counts: Vec<_> = self.counts.iter().collect();
        counts.sort_by_key(|(_, (_, first))| *first);
        let (values, counts): (Vec<_>, Vec<_>) = counts
            .into_iter()
            .map(|(key, (count, first))| {
                (self.spellings.get(first).unwrap_or(key).clone(), (*count).into())
            })
            .unzip();
        Ok(vec![list(&values, &self.item), list(&counts, &DataType::Int64)])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let [values, counts] = [0, 1].map(|index| states[index].as_list::<i32>().iter().flatten());
        for (values, counts) in values.zip(counts) {
            self.add(&values, counts.as_primitive::<Int64Type>().values().iter().copied())?;
        }
        Ok(())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + self.bytes
            + self.counts.capacity() * size_of::<(ScalarValue, i64, usize)>()
    }
}

/// The accumulator of `skewness`. Its state is the count, the mean, and the sums of squares and of
/// cubes about the mean.
#[derive(Debug)]
struct Skewness(Moments);

impl Accumulator for Skewness {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let values = values[0].as_primitive::<Float64Type>().iter().flatten();
        self.0 = values.map(Moments::of).fold(self.0, Moments::merge);
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0.skewness().into())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let Self(moments) = *self;
        let state = [moments.count, moments.mean(), moments.squares(), moments.cubes()];
        Ok(if moments.count == 0.0 { [0.0; 4] } else { state }.map(ScalarValue::from).into())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for row in 0..states[0].len() {
            let part = |index: usize| states[index].as_primitive::<Float64Type>().value(row);
            self.0 = self.0.merge(Moments::about_mean(part(0), part(1), part(2), part(3)));
        }
        Ok(())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

/// The accumulator of the `k` least or greatest values.
#[derive(Debug)]
struct TopK {
    item: DataType,
    descending: bool,
    k: usize,
    /// The candidates so far: fewer than `2 * k`, in no order.
    kept: Vec<ScalarValue>,
}

impl TopK {
    fn add(&mut self, values: &ArrayRef, k: Option<i64>) -> Result<()> {
        let Some(k @ 1..=MAX_KEPT) = k else {
            return exec_err!("k must be from 1 to {MAX_KEPT}");
        };
        self.k = k as usize;
        self.kept.extend(self.best(values)?);
        if self.kept.len() >= 2 * self.k { self.prune() } else { Ok(()) }
    }

    /// The first `k` of these values, in order.
    fn best(&self, values: &ArrayRef) -> Result<Vec<ScalarValue>> {
        let options = SortOptions { descending: self.descending, nulls_first: false };
        let indices =
            sort_to_indices(&sort_form(values).map_err(external)?, Some(options), Some(self.k))?;
        present(&take(values, &indices, None)?).collect()
    }

    fn prune(&mut self) -> Result<()> {
        if !self.kept.is_empty() {
            let kept = ScalarValue::iter_to_array(std::mem::take(&mut self.kept))?;
            self.kept = self.best(&kept)?;
        }
        Ok(())
    }
}

impl Accumulator for TopK {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        values[1]
            .as_primitive::<Int64Type>()
            .iter()
            .next()
            .map_or(Ok(()), |k| self.add(&values[0], k))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.prune()?;
        if self.kept.is_empty() {
            ScalarValue::try_from(&DataType::new_list(self.item.clone(), true))
        } else {
            Ok(list(&self.kept, &self.item))
        }
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?, (self.k as i64).into()])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let mut states =
            states[0].as_list::<i32>().iter().zip(states[1].as_primitive::<Int64Type>());
        states.try_for_each(|(values, k)| values.map_or(Ok(()), |values| self.add(&values, k)))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.kept.capacity() * self.kept.first().map_or(0, ScalarValue::size)
    }
}

/// The accumulator of the value in the first row that has the least key, or the greatest.
#[derive(Debug)]
struct ArgExtreme {
    descending: bool,
    /// The value and its key, which are null until there is a row in which neither is.
    best: Vec<ScalarValue>,
}

impl Accumulator for ArgExtreme {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let after_best = |index: usize| {
            let best = self.best[index].to_array()?;
            Ok(concat(&[&best, &cast(&values[index], best.data_type())?])?) as Result<ArrayRef>
        };
        let columns = [after_best(0)?, after_best(1)?];
        let options = SortOptions { descending: self.descending, nulls_first: false };
        let keys = comparable([(&columns[1], options)].into_iter()).map_err(external)?;
        let nulls = columns.each_ref().map(|column| column.logical_nulls());
        let counted = (0..keys.num_rows())
            .filter(|&row| nulls.iter().flatten().all(|nulls| nulls.is_valid(row)));
        if let Some(row) = counted.min_by_key(|&row| keys.row(row)) {
            let cell =
                |column: &ArrayRef| Ok(ScalarValue::try_from_array(column, row)?.compacted());
            self.best = columns.iter().map(cell).collect::<Result<_>>()?;
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.best[0].clone())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(self.best.clone())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn size(&self) -> usize {
        self.best.iter().map(ScalarValue::size).sum()
    }
}
