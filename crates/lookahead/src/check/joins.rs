//! The rules for joins.
//!
//! A row of an inner join needs just its two halves. In any other join a left row sees *all* its
//! candidates, if only to find that there are none, so the condition must bound them by left terms.

use std::ops::Range;
use std::sync::Arc;

use datafusion_common::{DFSchema, NullEquality};
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{BinaryExpr, Expr, Extension, Join, JoinType, LogicalPlan, Operator};
use thence_functions::IDENTITY;
use thence_functions::types::is_zoned;
use thence_join::Wait;
use thence_kernels::Direction;
use thence_plan::logical::provenance::routes_to_known;
use thence_plan::logical::{AsOf, Deletions, Site, What, is_lateral};

use super::Prover;
use super::facts::RowFacts;
use super::needs::{Need, Needs, SeenRows, SharedTerms, StepId};
use super::relation::{RowScope, SymbolicRelation, SymbolicValue, needs_of};
use super::steps::StepKind;
use super::terms::{Term, grain};
use super::times::call_shape;

/// One input of a join.
struct JoinInput<'p> {
    relation: SymbolicRelation,
    schema: &'p DFSchema,
    /// The fresh terms that were created for this input.
    terms: Range<Term>,
}

/// The pairs of rows that meet a condition.
struct JoinedPairs {
    facts: RowFacts,
    /// The needs of deciding whether a pair meets the condition.
    needs: Needs,
    step: StepId,
}

/// How many rows of the other side can match one row of a join.
#[derive(PartialEq)]
enum MatchesPerRow {
    Any,
    AtMostOne,
}

/// Rewrites a left join as an inner join, if `test` is sure to reject the rows that have no match.
pub fn tightened(plan: &LogicalPlan, test: &Expr) -> Option<LogicalPlan> {
    fn is_null_with(expr: &Expr, schema: &DFSchema) -> bool {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq, Minus, NotEq, Plus};
        match expr {
            Expr::Column(column) => schema.has_column(column),
            Expr::Cast(cast) => is_null_with(&cast.expr, schema),
            Expr::ScalarFunction(call) => {
                call.name() == IDENTITY && is_null_with(&call.args[0], schema)
            }
            Expr::Between(between) => is_null_with(&between.expr, schema),
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: Eq | NotEq | Lt | LtEq | Gt | GtEq | Plus | Minus,
                right,
            }) => is_null_with(left, schema) || is_null_with(right, schema),
            _ => false,
        }
    }
    let Site { input: LogicalPlan::Join(join @ Join { join_type: JoinType::Left, .. }), mark } =
        Site::of(plan)?
    else {
        return None;
    };
    let rejects = |test: &Expr| {
        is_null_with(
            if let Expr::IsNotNull(inner) = test { inner } else { test },
            join.right.schema(),
        )
    };
    split_conjunction(test).into_iter().any(rejects).then(|| {
        let input = LogicalPlan::Join(Join { join_type: JoinType::Inner, ..join.clone() });
        LogicalPlan::Extension(Extension { node: Arc::new(Site { input, mark: mark.clone() }) })
    })
}

impl Prover<'_> {
    fn sides<'p>(&mut self, [left, right]: [&'p LogicalPlan; 2]) -> [JoinInput<'p>; 2] {
        let start = self.terms.next();
        let first = self.relation(left);
        let middle = self.terms.next();
        let second = if is_lateral(right) {
            self.inside(right, first.row(left)).0
        } else {
            self.relation(right)
        };
        [
            JoinInput { relation: first, schema: left.schema(), terms: start..middle },
            JoinInput {
                relation: second,
                schema: right.schema(),
                terms: middle..self.terms.next(),
            },
        ]
    }

    /// Returns the cross product of the two sides, and its columns.
    fn crossed(
        &mut self,
        [left, right]: &[JoinInput<'_>; 2],
        step: StepId,
    ) -> (JoinedPairs, Vec<SymbolicValue>) {
        let mut facts = left.relation.facts.clone();
        facts.extend(right.relation.facts.clone());
        (
            JoinedPairs { facts, needs: Needs::default(), step },
            [&left.relation.columns[..], &right.relation.columns].concat(),
        )
    }

    pub(super) fn join(&mut self, join: &Join) -> SymbolicRelation {
        let sides = self.sides([&join.left, &join.right]);
        let is_marked = self.sites.last().is_some_and(|site| matches!(site.what, What::Join));
        let step = if is_marked {
            self.step(StepKind::Join, None)
        } else {
            self.step_in(StepKind::Join, &join.right)
        };
        let (mut pairs, columns) = self.crossed(&sides, step);
        let Ok(schema) = sides[0].schema.join(sides[1].schema) else {
            return SymbolicRelation {
                rows: self.unbounded(StepKind::Unknown, None),
                columns,
                ..SymbolicRelation::default()
            };
        };
        let row = RowScope { schema: &schema, columns: &columns };
        let equals = if join.null_equality == NullEquality::NullEqualsNull {
            Operator::IsNotDistinctFrom
        } else {
            Operator::Eq
        };
        for (left_key, right_key) in &join.on {
            let needs = self.compared([left_key, right_key], equals, row, &mut pairs.facts);
            pairs.needs.add(&needs);
        }
        if let Some(test) = &join.filter {
            let needs = self.condition(test, row, &mut pairs.facts);
            pairs.needs.add(&needs);
        }

        let [left, right] = &sides;
        match join.join_type {
            JoinType::Inner => self.inner(sides, pairs, columns),
            JoinType::Left => self.outer_join([left, right], &pairs, MatchesPerRow::Any),
            JoinType::Right => {
                // Rows follow the left side even here, so their order depends on every match.
                let mut joined = self.outer_join([right, left], &pairs, MatchesPerRow::Any);
                joined.columns.rotate_left(right.relation.columns.len());
                let order = self.gather(
                    &left.relation.order,
                    SeenRows { facts: &pairs.facts, shared: &self.shared_by(right) },
                    step,
                );
                joined.order.add(&needs_of(joined.columns.first()).with(&order));
                joined
            }
            JoinType::Full => self.full([left, right], &pairs),
            JoinType::LeftSemi | JoinType::LeftAnti if !join.null_aware => {
                let seen = SeenRows { facts: &pairs.facts, shared: &self.shared_by(left) };
                let candidates =
                    self.gather(&pairs.needs.clone().with(&right.relation.rows), seen, step);
                SymbolicRelation {
                    rows: candidates.with(&left.relation.rows),
                    ..left.relation.clone()
                }
            }
            _ => {
                let rows = self.unbounded(StepKind::Unknown, None);
                let columns =
                    join.schema.fields().iter().map(|field| self.terms.fresh(field.data_type()));
                let columns =
                    columns.map(|point| SymbolicValue { point, needs: Needs::default() }).collect();
                SymbolicRelation { rows, columns, ..SymbolicRelation::default() }
            }
        }
    }

    fn shared_by(&self, side: &JoinInput<'_>) -> SharedTerms {
        let mut shared = self.shared([]);
        shared.ranges.push(side.terms.clone());
        shared
    }

    fn inner(
        &mut self,
        sides: [JoinInput<'_>; 2],
        JoinedPairs { facts, needs, step }: JoinedPairs,
        columns: Vec<SymbolicValue>,
    ) -> SymbolicRelation {
        let [left, right] = sides.map(|side| side.relation);
        let is_timed =
            |side: &SymbolicRelation| side.rows.0.keys().any(|need| !need.bounds.is_empty());
        let are_timed = is_timed(&left) && is_timed(&right);
        let rows = left.rows.with(&right.rows).map(|need| {
            if are_timed
                && matches!(self.steps[need.culprit].kind, StepKind::Source(_) | StepKind::Join)
                && !need.is_adrift
                && !need.bounds.is_empty()
            {
                need.culprit = step;
                need.is_adrift = true;
            }
            are_timed.then_some(step)
        });
        let unique = left.unique.zip(right.unique).map(|(left, right)| [left, right].concat());
        self.moor(SymbolicRelation {
            columns,
            rows: rows.with(&needs),
            order: left.order.with(&right.order),
            facts,
            unique,
            sorted: None,
        })
    }

    /// Clears [`Need::is_adrift`] once one source's time is the latest in each row. From then on
    /// the join is not the first step to report.
    pub(super) fn moor(&self, mut relation: SymbolicRelation) -> SymbolicRelation {
        let adrift: Vec<&Need> = relation.rows.0.keys().filter(|need| need.is_adrift).collect();
        let is_latest = |need: &&Need| {
            let covers = |goal| {
                adrift.iter().all(|other| relation.facts.reaches(&self.terms, &other.bounds, goal))
            };
            need.bounds.iter().any(|bound| covers(bound.point))
        };
        if !adrift.is_empty() && relation.rows.0.keys().any(|need| is_latest(&need)) {
            relation.rows = relation.rows.map(|need| {
                need.is_adrift = false;
                None
            });
        }
        relation
    }

    /// The rule for an outer join: every row of `kept`, with its matches or nulls.
    fn outer_join(
        &mut self,
        [kept, other]: [&JoinInput<'_>; 2],
        pairs: &JoinedPairs,
        matches: MatchesPerRow,
    ) -> SymbolicRelation {
        let shared = self.shared_by(kept);
        let seen = SeenRows { facts: &pairs.facts, shared: &shared };
        let step = pairs.step;
        let candidates = self.gather(&pairs.needs.clone().with(&other.relation.rows), seen, step);
        let is_matched = |term: &Term| {
            let fixes = |[column_term, key]: [Term; 2]| {
                column_term == *term && shared.fixes(&self.terms, key)
            };
            pairs.facts.equal.iter().any(|&[a, b]| fixes([a, b]) || fixes([b, a]))
        };
        let mut joined = kept.relation.clone();
        if matches == MatchesPerRow::Any
            && !other.relation.unique.as_ref().is_some_and(|unique| unique.iter().all(is_matched))
        {
            joined.rows.add(&candidates);
            joined.order.add(&self.gather(&other.relation.order, seen, step));
            joined.unique = None;
        }
        for (column, field) in other.relation.columns.iter().zip(other.schema.fields()) {
            let needs = self.gather(&column.needs, seen, step).with(&candidates);
            joined.columns.push(SymbolicValue {
                point: self.picked(column.point, field.data_type(), seen),
                needs,
            });
        }
        SymbolicRelation { sorted: None, ..joined }
    }

    /// The rule for a full join, as the union of a left and a right join. Where two columns are
    /// equal, so is their `coalesce`.
    fn full(
        &mut self,
        [left, right]: [&JoinInput<'_>; 2],
        pairs: &JoinedPairs,
    ) -> SymbolicRelation {
        let width = left.relation.columns.len();
        let index_of = |side: &JoinInput<'_>, term| {
            side.relation
                .columns
                .iter()
                .position(|column| column.point == super::terms::OffsetTerm::from(term))
        };
        let both_ways = pairs.facts.equal.iter().flat_map(|&[a, b]| [[a, b], [b, a]]);
        let merged: Vec<[usize; 2]> = both_ways
            .filter_map(|[a, b]| Some([index_of(left, a)?, width + index_of(right, b)?]))
            .collect();

        let mut halves = [
            self.outer_join([left, right], pairs, MatchesPerRow::Any),
            self.outer_join([right, left], pairs, MatchesPerRow::Any),
        ];
        halves[1].columns.rotate_left(right.relation.columns.len());
        for (side, half) in halves.iter_mut().enumerate() {
            let matches = needs_of([half.columns.last(), half.columns.first()][side]);
            half.rows.add(&matches);
            let copies: Vec<SymbolicValue> =
                merged.iter().map(|indices| half.columns[indices[side]].clone()).collect();
            half.columns.extend(copies);
        }
        let types: Vec<_> = left
            .schema
            .fields()
            .iter()
            .chain(right.schema.fields())
            .map(|field| field.data_type())
            .collect();
        let mut joined = self.union(
            halves.into(),
            types.iter().copied().chain(merged.iter().map(|[left_index, _]| types[*left_index])),
        );
        for (indices, column) in merged.iter().zip(joined.columns.split_off(types.len())) {
            // Offsets could make the terms equal where the columns are not.
            let [a, b] = [
                left.relation.columns[indices[0]].point,
                right.relation.columns[indices[1] - width].point,
            ];
            let is_at_most = |low, high| {
                pairs.facts.reaches(
                    &self.terms,
                    &[super::facts::UpperBound { point: low, is_sure: true }],
                    high,
                )
            };
            if is_at_most(a, b) && is_at_most(b, a) {
                for indices in [*indices, [indices[1], indices[0]]] {
                    let arguments =
                        indices.map(|index| (joined.columns[index].point, types[index]));
                    self.terms.identify(
                        call_shape("coalesce", arguments, types[indices[0]]),
                        column.point,
                    );
                }
            }
        }
        joined
    }

    pub(super) fn asof(&mut self, join: &AsOf) -> SymbolicRelation {
        let mut sides = self.sides([&join.inputs[0], &join.inputs[1]]);
        let kind = match join.terms.direction {
            Direction::Backward if !routes_to_known(&join.inputs[1], &join.known).is_empty() => {
                StepKind::AsOf
            }
            Direction::Backward => StepKind::AsOfOther(join.known.schema_name().to_string()),
            _ => StepKind::AsOfAhead,
        };
        let step = self.step(kind, None);
        let (mut pairs, mut columns) = self.crossed(&sides, step);
        let row = RowScope { schema: &join.schema, columns: &columns };
        let facts = &mut pairs.facts;

        let mut needs = Needs::default();
        for key in &join.keys {
            // The sides of a key have yet to be cast to one type.
            let key_types = [&key.left, &key.right].map(|operand| row.type_of(operand));
            let op = match (key_types[0] == key_types[1], key.nulls_match) {
                (false, _) => Operator::NotEq,
                (true, true) => Operator::IsNotDistinctFrom,
                (true, false) => Operator::Eq,
            };
            needs.add(&self.compared([&key.left, &key.right], op, row, facts));
        }
        // A deletion counts whether or not it meets the condition.
        let mut unused = RowFacts::default();
        for test in join.gate.iter().chain(&join.condition) {
            needs.add(&self.condition(
                test,
                row,
                if join.deletions.is_some() { &mut unused } else { facts },
            ));
        }
        let at = self.value(join.written_at(), row);
        let known = self.value(&join.known, row);
        if join.terms.direction == Direction::Backward {
            let types = [&join.at, &join.known].map(|time| row.type_of(time));
            let wait = join.terms.wait;
            let strict_gap = i128::from(
                join.terms.strict && types.iter().all(|data_type| grain(data_type).is_some()),
            );
            let is_local = wait.zones.is_some_and(|[left, right]| left == right)
                && !types.iter().any(is_zoned);
            let local = is_local.then_some(Wait { zones: None, delay: None, ..wait });
            for wait in [wait].into_iter().chain(local) {
                let zone = wait.instant_zones().map(|[left, _]| left);
                let at = self.terms.in_zone(at.point, &types[0], zone);
                let mut usable = self.terms.usable_from(known.point, &types[1], wait);
                if wait.days_in_two_zones {
                    // A strict comparison is of the dates as written.
                    facts.at_most(&self.terms, usable, at);
                    usable = self.terms.waited(known.point, &types[1], wait.without_day_rule());
                }
                facts.at_most(&self.terms, usable.plus(strict_gap), at);
            }
        }
        let mut ranks =
            self.values(join.keys.iter().map(|key| &key.right).chain(&join.events), row);
        ranks.push(known);
        let deletions = self.values(join.deletions.iter().flat_map(Deletions::exprs), row);
        let ties = if deletions.is_empty() {
            sides[1].relation.ties(&ranks)
        } else {
            sides[1].relation.order.clone()
        };
        pairs.needs =
            needs.with(&at.needs).with(&needs_of(ranks.iter().chain(&deletions))).with(&ties);

        let masked = self.values(join.masks.iter().map(|mask| &mask.value), row);
        for (mask, value) in join.masks.iter().zip(masked) {
            let column = mask
                .column
                .try_as_col()
                .and_then(|column| sides[1].schema.maybe_index_of_column(column));
            let index = column.expect("a mask is of a right column");
            columns[sides[0].relation.columns.len() + index] = value.clone();
            sides[1].relation.columns[index] = value;
        }

        let mut joined = self.outer_join([&sides[0], &sides[1]], &pairs, MatchesPerRow::AtMostOne);
        if join.is_inner {
            let seen = SeenRows { facts: &pairs.facts, shared: &self.shared_by(&sides[0]) };
            joined.rows.add(&self.gather(
                &pairs.needs.clone().with(&sides[1].relation.rows),
                seen,
                step,
            ));
            for (column, paired) in joined.columns.iter_mut().zip(&columns) {
                column.point = paired.point;
            }
            joined.facts = pairs.facts;
        }
        joined
    }
}
