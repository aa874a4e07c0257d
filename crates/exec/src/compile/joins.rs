//! Compiling joins of every kind.

use std::sync::{Arc, OnceLock};

use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use datafusion_expr::utils::{conjunction, split_conjunction_owned};
use datafusion_expr::{Expr, JoinType, LogicalPlan, UserDefinedLogicalNode};
use thence_error::Result;
use thence_functions::MapDataFusionError;
use thence_plan::logical;
use thence_plan::logical::{Conditions, KeyPair, RangeJoin, RowLimit};

use super::{Compiler, Demand, KeptVersions, index_or_push, texts, unsupported, watch_times};
use crate::Node;
use crate::asof::{AsOfColumns, AsOfJoin, AsOfWatch, Coverage, KnownTimeScan, MidnightCheck};
use crate::join::{Join, VersionRanking};
use crate::keys::KeyColumns;
use crate::node::NodeColumn;
use crate::right_sides::RightSide;
use crate::table::Narrowing;

/// What a hash join is to do.
struct JoinSpec<'p> {
    plans: [&'p LogicalPlan; 2],
    kind: JoinType,
    keys: Vec<KeyPair>,
    condition: Option<Expr>,
    is_null_aware: bool,
    limit: Option<RowLimit>,
}

/// Returns why a join tries pairs of rows that it may not keep, if it does.
fn why_pairs(keys: &[KeyPair], conditions: &Conditions, right: &LogicalPlan) -> Option<String> {
    let has_bounds = !conditions.bounds.is_empty();
    let among = match (keys.is_empty(), has_bounds) {
        (_, true) => " in range",
        (false, _) => " with equal keys",
        _ => "",
    };
    let unindexed =
        conditions.others.iter().cloned().chain(conditions.keys.iter().map(KeyPair::test));
    let reason = match conjunction(unindexed) {
        _ if right.max_rows().is_some_and(|rows| rows <= 1) => return None,
        Some(test) => format!("no index serves {}", texts([&test])),
        None if keys.is_empty() && !has_bounds => "no condition relates its two sides".to_owned(),
        None => return None,
    };
    Some(format!("tries every pair of rows{among}, since {reason}"))
}

/// A join's inputs, with columns added for it.
struct JoinInputs {
    inputs: Vec<Node>,
    widths: [usize; 2],
    keys: [KeyColumns; 2],
    /// The columns of each side's other expressions.
    others: [Vec<usize>; 2],
}

impl JoinInputs {
    /// Returns the output columns of both sides. One that is not `wanted` has the null type.
    fn outputs(&self, wanted: &[bool]) -> Vec<NodeColumn> {
        let outputs =
            self.inputs.iter().zip(self.widths).flat_map(|(input, width)| &input.outputs[..width]);
        outputs
            .zip(wanted)
            .map(
                |(output, &is_wanted)| {
                    if is_wanted { output.moved() } else { NodeColumn::new(&DataType::Null) }
                },
            )
            .collect()
    }
}

impl Compiler<'_> {
    fn prepare(
        &self,
        plans: [&LogicalPlan; 2],
        keys: &[KeyPair],
        others: [Vec<&Expr>; 2],
        of_left: &Demand,
    ) -> Result<JoinInputs> {
        let exprs = logical::key_exprs(plans, keys)?;
        let widths = plans.map(|plan| plan.schema().fields().len());
        let mut prepared = JoinInputs {
            inputs: Vec::new(),
            widths,
            keys: Default::default(),
            others: Default::default(),
        };
        for (side, plan) in plans.into_iter().enumerate() {
            let side_exprs = exprs[side].iter().chain(others[side].iter().copied());
            // A right side that is not fed may be the same plan node as the fed left side, so it is
            // compiled without the feeds.
            let input = if side == self.feeds.len() && side > 0 {
                Compiler::new(self.runner, None).compile(plan)?
            } else {
                self.node(plan, if side == 0 { of_left.clone() } else { Demand::all(plan) })?
            };
            let (input, mut columns) = self.with_columns(input, plan.schema(), side_exprs)?;
            prepared.others[side] = columns.split_off(keys.len());
            prepared.keys[side] = KeyColumns {
                columns,
                nulls_match: keys.iter().map(|key| key.nulls_match).collect(),
            };
            prepared.inputs.push(input);
        }
        Ok(prepared)
    }

    pub(super) fn join(&self, join: &datafusion_expr::Join, wanted: Vec<bool>) -> Result<Node> {
        let kind = join.join_type;
        if matches!(kind, JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark) {
            return Err(unsupported("this kind of join"));
        }
        let mut keys = KeyPair::of_join(join);
        let mut condition = join.filter.clone();
        let is_null_aware = join.null_aware && keys.len() == 1 && condition.is_none();
        if join.null_aware && !is_null_aware {
            // A correlated NOT IN. Its own comparison comes first, and rules a row out unless it is
            // false.
            let comparison =
                (!keys.is_empty()).then(|| keys.remove(0)).map(|key| key.left.eq(key.right));
            let mut tests: Vec<Expr> = comparison
                .into_iter()
                .chain(condition.into_iter().flat_map(split_conjunction_owned))
                .collect();
            tests.iter_mut().take(1).for_each(|test| *test = test.clone().is_not_false());
            condition = conjunction(tests);
        }
        let plans = [&*join.left, &*join.right];
        self.hash_join(
            JoinSpec { plans, kind, keys, condition, is_null_aware, limit: None },
            wanted,
        )
    }

    /// Compiles a join that gives each left row only some of its matches.
    pub(super) fn first_rows(
        &self,
        join: &RangeJoin,
        limit: RowLimit,
        wanted: Vec<bool>,
    ) -> Result<Node> {
        let mut conditions = join.conditions();
        let keys = std::mem::take(&mut conditions.keys);
        let condition = conjunction([conditions.of_pairs(), conditions.of_right].concat());
        let plans = join.inputs.each_ref();
        self.hash_join(
            JoinSpec {
                plans,
                kind: JoinType::Left,
                keys,
                condition,
                is_null_aware: false,
                limit: Some(limit),
            },
            wanted,
        )
    }

    fn hash_join(&self, spec: JoinSpec<'_>, mut wanted: Vec<bool>) -> Result<Node> {
        let JoinSpec { plans, kind, keys, condition, is_null_aware, limit } = spec;
        let tests = keys
            .iter()
            .map(KeyPair::to_string)
            .chain(condition.iter().map(|condition| texts([condition])));
        let words = match kind {
            JoinType::LeftSemi => "Semi".to_owned(),
            JoinType::LeftAnti => "Anti".to_owned(),
            JoinType::LeftMark => "Mark".to_owned(),
            other => other.to_string(),
        };
        let conditions = Conditions::of(&condition, plans[0].schema());
        let why_pairs = why_pairs(&keys, &conditions, plans[1]);
        let mut label = format!("{words} join: {}", tests.collect::<Vec<_>>().join(" AND "));
        label.extend((!conditions.bounds.is_empty()).then_some(", by a range index"));
        label.extend(limit.map(|RowLimit { skip, fetch }| {
            format!(", at most {fetch} after {skip} for each row")
        }));
        label.extend(why_pairs.iter().map(|why| format!("; {why}")));

        let both = plans[0].schema().join(plans[1].schema()).map_df_err()?;
        let ranges = self.range_condition(&conditions, plans, &both)?;
        let condition = condition.map(|condition| self.condition(&condition, &both)).transpose()?;
        let prepared = self.prepare(plans, &keys, Default::default(), &Demand::all(plans[0]))?;
        let is_marked = kind == JoinType::LeftMark;
        wanted.truncate(wanted.len() - usize::from(is_marked));
        let mut outputs = prepared.outputs(&wanted);
        outputs.extend(is_marked.then(|| NodeColumn::new(&DataType::Boolean)));
        wanted.resize(both.fields().len(), false);
        let JoinInputs { mut inputs, widths, keys, .. } = prepared;
        let mut join = Join {
            kind,
            keys,
            widths,
            condition,
            ranges,
            limit,
            why_pairs: why_pairs.map_or_else(OnceLock::new, OnceLock::from),
            versions: None,
            is_null_aware,
            wanted,
            reductions: Default::default(),
            loaded: Default::default(),
        };
        if self.feeds.is_empty() {
            join.add_reductions(&mut inputs);
        }
        Ok(Node::new(label, join, inputs, outputs))
    }

    pub(super) fn asof(&self, join: &logical::AsOf, wanted: Vec<bool>) -> Result<Node> {
        let deletions = join.deletions.iter().flat_map(logical::Deletions::exprs);
        let others = [
            [&join.at].into_iter().chain(&join.gate).collect(),
            [&join.known].into_iter().chain(&join.events).chain(deletions).collect(),
        ];
        let mut of_left = Demand::all(&join.inputs[0]);
        // A stream's checkpoints hold whole left rows.
        if self.feeds.is_empty() {
            let schema = join.inputs[0].schema();
            of_left.columns.copy_from_slice(&wanted[..schema.fields().len()]);
            for column in join.expressions().iter().flat_map(Expr::column_refs) {
                schema
                    .maybe_index_of_column(column)
                    .into_iter()
                    .for_each(|index| of_left.columns[index] = true);
            }
        }
        let prepared = self.prepare(join.inputs.each_ref(), &join.keys, others, &of_left)?;
        let mut outputs = prepared.outputs(&wanted);
        let JoinInputs { inputs, widths, keys, others: [left, mut right] } = prepared;
        let deletions = right.split_off(1 + join.events.len());
        let typed =
            |side: usize, column: usize| (column, inputs[side].outputs[column].data_type.clone());
        let floats = [0, 1].map(|side| {
            keys[side]
                .columns
                .iter()
                .copied()
                .filter(|&key| typed(side, key).1.is_floating())
                .collect()
        });
        let at = typed(0, left[0]);
        let known = typed(1, right[0]);
        let event = right.get(1).map(|&event| typed(1, event));
        let coverage = [Coverage::Batch, Coverage::Whole, Coverage::SoFar][self.feeds.len().min(2)];
        let midnight_check = MidnightCheck::new(join, coverage);
        let gate = left.get(1).copied();
        let times = AsOfColumns {
            terms: join.terms,
            at,
            known,
            event,
            gate,
            floats,
            findings: Arc::default(),
            midnight_check,
        };
        let left_keys = keys[0].clone();
        let watched = times.clone();
        let finish = |node: Node| {
            let node = self.narrowed(join, node, left_keys, left[0]);
            if coverage != Coverage::Batch {
                return node;
            }
            let is_narrowed = node.operator::<Narrowing>().is_some();
            let skipped = is_narrowed.then(|| known_time_scan(join));
            AsOfWatch::above(node, watched, skipped)
        };
        let label = std::fmt::from_fn(|f| join.fmt_for_explain(f)).to_string();

        if self.kept_versions == KeptVersions::All
            || join.condition.is_some()
            || join.events.len() > 1
            || !deletions.is_empty()
        {
            let both: &DFSchema = &join.schema;
            let condition = join
                .condition
                .as_ref()
                .map(|condition| self.condition(condition, both))
                .transpose()?;
            let precedence = right.into_iter().skip(2).collect();
            let versions = Some(VersionRanking { times, precedence, deletions });
            let kind = if join.is_inner { JoinType::Inner } else { JoinType::Left };
            let operator = Join {
                kind,
                keys,
                widths,
                condition,
                ranges: None,
                limit: None,
                why_pairs: OnceLock::new(),
                versions,
                is_null_aware: false,
                wanted,
                reductions: Default::default(),
                loaded: Default::default(),
            };
            return Ok(finish(Node::new(label, operator, inputs, outputs)));
        }
        // The left columns pass through, and stay whole unless rows are dropped or spooled.
        let stays_whole = !join.is_inner && inputs[0].size.is_some();
        for (output, left_output) in outputs.iter_mut().zip(&inputs[0].outputs[..widths[0]]) {
            *output = if stays_whole { left_output.clone() } else { left_output.moved() };
        }
        let payload: Vec<_> = (0..widths[1]).filter(|column| wanted[widths[0] + column]).collect();
        let right_side = match self.may_narrow(join, &inputs) {
            Some(_) => None,
            None => self.right_side(join, &payload, &times.at.1)?,
        };
        let is_inner = join.is_inner;
        let operator = AsOfJoin { keys, times, is_inner, widths, payload, right_side };
        Ok(finish(Node::new(label, operator, inputs, outputs)))
    }

    /// Numbers a join's right side, unless its rows may differ from one scan to the next.
    fn right_side(
        &self,
        join: &logical::AsOf,
        payload: &[usize],
        at: &DataType,
    ) -> Result<Option<usize>> {
        if !self.feeds.is_empty() || !self.recursions.borrow().is_empty() {
            return Ok(None);
        }
        let [_, keys] = logical::key_exprs(join.inputs.each_ref(), &join.keys)?;
        let values = keys.iter().chain([&join.known]).chain(&join.events);
        Ok(logical::Rows::of(&join.inputs[1], values).map(|rows| {
            let side = RightSide {
                rows,
                nulls_match: join.keys.iter().map(|key| key.nulls_match).collect(),
                payload: payload.to_vec(),
                terms: join.terms,
                at: at.clone(),
            };
            index_or_push(&mut self.right_sides.borrow_mut(), side)
        }))
    }
}

fn known_time_scan(join: &logical::AsOf) -> KnownTimeScan {
    let rows = join.inputs[1].clone();
    let known = join.known.clone();
    Box::new(move |timing, midnights, pool| {
        watch_times(&rows, &known, thence_join::Side::Right, timing, midnights, pool)
    })
}
