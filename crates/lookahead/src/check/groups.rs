//! The rules for operators in which a row sees others of its own relation.
//!
//! The rows that it sees share its keys, and may all come before it in some order. Only through
//! those keys and that order can their known times be bounded by anything in the row itself.

use datafusion_expr::expr::{AggregateFunction, NullTreatment, WindowFunction};
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{
    Aggregate, DistinctOn, Expr, GroupingSet, Limit, LogicalPlan, SortExpr, Window,
    WindowFrameBound, WindowFrameUnits,
};
use thence_parser::Exclusion;
use thence_plan::logical::folded;
use thence_plan::logical::wide::ColumnIndex;

use super::Prover;
use super::expression::NarrowRow;
use super::facts::RowFacts;
use super::needs::{Needs, SeenRows, SharedTerms, TermOrder};
use super::relation::{SymbolicRelation, SymbolicValue, needs_of, order_of, unaliased};
use super::steps::{StepKind, WindowReach};
use super::terms::Term;
use super::times::amount;
use super::validity::{NextTime, takes_next};

/// The aggregates whose result does not depend on the order of their rows.
const UNORDERED: [&str; 11] = [
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "median",
    "stddev",
    "stddev_pop",
    "var",
    "var_pop",
    "corr",
];

/// The functions whose result is their first argument in one of the rows that they see.
const PICKING: [&str; 7] = ["min", "max", "first_value", "last_value", "nth_value", "lag", "lead"];

fn terms_of(values: &[SymbolicValue]) -> Vec<Term> {
    values.iter().map(|value| value.point.term).collect()
}

/// Whether a window function sees no row after its own, and whether it sees none before.
fn looks(call: &WindowFunction) -> (bool, bool) {
    use WindowFrameBound::{Following, Preceding};
    let frame = &call.params.window_frame;
    match call.fun.name() {
        "row_number" | "rank" | "dense_rank" => (true, false),
        "percent_rank" | "cume_dist" | "ntile" | "fill" => (false, false),
        name @ ("lag" | "lead") => {
            let rows = call.params.args.get(1).map_or(Some(1), |rows| amount(&folded(rows)?));
            let back = rows.map(|rows| if name == "lag" { rows } else { -rows });
            (back.is_some_and(|rows| rows >= 0), back.is_some_and(|rows| rows <= 0))
        }
        // The first row of a frame that holds the row itself comes no later than that.
        "first_value" if holds_all(call) => (true, false),
        _ => (!matches!(frame.end_bound, Following(_)), !matches!(frame.start_bound, Preceding(_))),
    }
}

/// Whether a window function counts every row of its partition, the row itself among them.
fn holds_all(call: &WindowFunction) -> bool {
    let params = &call.params;
    let excludes = |key: &Expr| {
        key.as_literal().and_then(|key| key.try_as_str()?).and_then(Exclusion::of_key).is_some()
    };
    params.window_frame.start_bound.is_unbounded()
        && params.window_frame.end_bound.is_unbounded()
        && params.filter.is_none()
        && params.null_treatment != Some(NullTreatment::IgnoreNulls)
        && !params.partition_by.iter().any(excludes)
}

/// Whether every grouping set has this key.
fn is_always_key(key: &Expr, groups: &[Expr]) -> bool {
    match groups {
        [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => {
            sets.iter().all(|set| set.contains(key))
        }
        [Expr::GroupingSet(_)] => false,
        _ => true,
    }
}

impl Prover<'_> {
    /// Returns the first sort key that can differ among rows that have `shared` in common.
    fn leading<'k>(
        &self,
        keys: &'k [SortExpr],
        values: &'k [SymbolicValue],
        shared: &SharedTerms,
    ) -> Option<(&'k SortExpr, &'k SymbolicValue)> {
        keys.iter().zip(values).find(|(_, value)| !shared.fixes(&self.terms, value.point.term))
    }

    pub(super) fn window(&mut self, plan: &Window) -> SymbolicRelation {
        let mut input = self.relation(&plan.input);
        let width = input.columns.len();
        let index = ColumnIndex::new(plan.input.schema());
        for (expr, field) in plan.window_expr.iter().zip(&plan.schema.fields()[width..]) {
            let read = NarrowRow::new(expr, &index, &input.columns[..width]);
            let row = read.row();
            let Expr::WindowFunction(call) = unaliased(expr) else {
                let value = SymbolicValue {
                    point: self.terms.fresh(field.data_type()),
                    needs: self.unbounded(StepKind::Unknown, None),
                };
                input.columns.push(value);
                continue;
            };
            let name = call.fun.name();
            let params = &call.params;
            let partition = self.values(&params.partition_by, row);
            let order = self.values(params.order_by.iter().map(|key| &key.expr), row);
            let arguments = self.values(params.args.iter().chain(params.filter.as_deref()), row);

            let mut shared = self.shared(terms_of(&partition));
            let (is_back, is_ahead) = looks(call);
            let leading = self.leading(&params.order_by, &order, &shared);
            shared.order = leading.and_then(|(key, value)| {
                let back = order_of(key, value).filter(|_| is_back);
                back.or(order_of(&key.reverse(), value).filter(|_| is_ahead))
            });
            // No row with a greater value than this one's can be the least.
            if name == "min" && holds_all(call) {
                shared.order =
                    Some(TermOrder { term: arguments[0].point.term, nulls_first: false });
            }
            let reach = match leading {
                _ if name == "min" && holds_all(call) => WindowReach::Whole,
                _ if matches!(name, "percent_rank" | "cume_dist" | "ntile") => WindowReach::Whole,
                _ if name == "fill" => WindowReach::Ahead,
                None if is_back => WindowReach::Unordered,
                None => WindowReach::Whole,
                Some((key, _)) if !key.asc && is_back => {
                    WindowReach::Falling { ranks: name.contains("rank") || name == "row_number" }
                }
                Some(_) if shared.order.is_none() => WindowReach::Ahead,
                Some((key, _)) => WindowReach::By {
                    key: key.expr.schema_name().to_string(),
                    nulls_first: shared.order.is_some_and(|key| key.nulls_first),
                },
            };
            let step = self.step(StepKind::Window(reach), Some(field.name()));

            let mut needs =
                needs_of(partition.iter().chain(&order).chain(&arguments)).with(&input.rows);
            let counts_peers =
                params.window_frame.units != WindowFrameUnits::Rows && UNORDERED.contains(&name);
            if !counts_peers && !name.contains("rank") {
                needs.add(&input.ties(partition.iter().chain(&order)));
            }
            let seen = SeenRows { facts: &input.facts, shared: &shared };
            // A third argument is a default, which comes from no row.
            let point = match arguments
                .first()
                .filter(|_| PICKING.contains(&name) && params.args.len() < 3)
            {
                Some(first) => self.picked(first.point, field.data_type(), seen),
                None => self.terms.fresh(field.data_type()),
            };
            if let Some(((key, time), is_closed)) = leading.zip(takes_next(call))
                && (key.asc, key.nulls_first) == (true, false)
                && time.point == arguments[0].point
            {
                let facts = input.facts.clone();
                let next =
                    NextTime { needs: needs.clone(), facts, time: time.point, is_closed, step };
                self.next_times.insert(point.term, next);
            }
            input.columns.push(SymbolicValue { point, needs: self.gather(&needs, seen, step) });
        }
        SymbolicRelation { sorted: None, ..input }
    }

    pub(super) fn aggregate(&mut self, plan: &Aggregate) -> SymbolicRelation {
        let input = self.relation(&plan.input);
        let row = input.row(&plan.input);
        let fields = plan.schema.fields();
        let exprs = grouping_set_to_exprlist(&plan.group_expr).unwrap_or_default();
        let mut columns = self.values(exprs.iter().copied(), row);
        let members = needs_of(&columns).with(&input.rows);
        let mut keys = Vec::new();
        for ((expr, column), field) in exprs.iter().zip(&mut columns).zip(fields) {
            match is_always_key(expr, &plan.group_expr) {
                true => keys.push(column.point.term),
                false => column.point = self.terms.fresh(field.data_type()),
            }
        }
        let is_plain = !plan.group_expr.iter().any(|expr| matches!(expr, Expr::GroupingSet(_)));
        let shared = self.shared(keys.clone());
        let calls = fields.len() - plan.aggr_expr.len();
        for field in &fields[columns.len()..calls] {
            columns.push(SymbolicValue {
                point: self.terms.fresh(field.data_type()),
                needs: Needs::default(),
            });
        }
        let earliest = if is_plain && !keys.is_empty() {
            self.earliest(plan, &input, &members, &shared)
        } else {
            None
        };
        let from_start = SharedTerms {
            order: earliest
                .as_ref()
                .map(|time| TermOrder { term: time.point.term, nulls_first: false }),
            ..shared.clone()
        };
        let kind = StepKind::Aggregate {
            keys: exprs.iter().map(|key| unaliased(key).schema_name().to_string()).collect(),
        };

        let index = ColumnIndex::new(plan.input.schema());
        for (expr, field) in plan.aggr_expr.iter().zip(&fields[calls..]) {
            let read = NarrowRow::new(expr, &index, &input.columns);
            let row = read.row();
            let Expr::AggregateFunction(AggregateFunction { func, params }) = unaliased(expr)
            else {
                columns.push(SymbolicValue {
                    point: self.terms.fresh(field.data_type()),
                    needs: self.unbounded(StepKind::Unknown, None),
                });
                continue;
            };
            let name = func.name();
            let step = self.step(kind.clone(), Some(field.name()));
            let arguments = self.values(&params.args, row);
            let order = self.values(params.order_by.iter().map(|key| &key.expr), row);
            let mut needs = needs_of(arguments.iter().chain(&order)).with(&members);
            if !UNORDERED.contains(&name) {
                needs.add(&input.ties(&order));
            }
            let mut facts = input.facts.clone();
            params.filter.iter().for_each(|test| needs.add(&self.condition(test, row, &mut facts)));

            let is_earliest = |value: Option<&SymbolicValue>| {
                params.filter.is_none()
                    && value
                        .zip(earliest.as_ref())
                        .is_some_and(|(value, earliest)| value.point == earliest.point)
            };
            let is_least = name == "min" && is_earliest(arguments.first());
            let is_first = name == "first_value"
                && params.null_treatment != Some(NullTreatment::IgnoreNulls)
                && is_earliest(order.first())
                && (params.order_by[0].asc, params.order_by[0].nulls_first) == (true, false);
            let seen = SeenRows {
                facts: &facts,
                shared: if is_least || is_first { &from_start } else { &shared },
            };
            let point = match arguments.first() {
                Some(first) if is_least => first.point,
                Some(first) if PICKING.contains(&name) => {
                    self.picked(first.point, field.data_type(), seen)
                }
                _ => self.terms.fresh(field.data_type()),
            };
            columns.push(SymbolicValue { point, needs: self.gather(&needs, seen, step) });
        }
        if plan.group_expr.is_empty() {
            // There is one row even if the input has none, so nothing that was true of those holds.
            return SymbolicRelation {
                columns,
                unique: Some(Vec::new()),
                ..SymbolicRelation::default()
            };
        }
        let first_call = fields.get(calls).map(|field| field.name().as_str());
        let step = self.step(kind, first_call);
        let rows = self.gather(
            &needs_of(&earliest).with(&members),
            SeenRows { facts: &input.facts, shared: &from_start },
            step,
        );
        let order = self.group_order(&input, &members, &shared);
        // The empty grouping set, too, has a row where the input has none.
        let facts = if keys.is_empty() { RowFacts::default() } else { input.facts };
        SymbolicRelation {
            columns,
            rows,
            order,
            facts,
            unique: is_plain.then_some(keys),
            sorted: None,
        }
    }

    /// Finds a time whose `min` the aggregate takes, and which bounds when rows are known. A group
    /// exists as soon as its earliest row does, so from here on that row stands for the group.
    fn earliest(
        &mut self,
        plan: &Aggregate,
        input: &SymbolicRelation,
        members: &Needs,
        shared: &SharedTerms,
    ) -> Option<SymbolicValue> {
        plan.aggr_expr.iter().find_map(|expr| {
            let Expr::AggregateFunction(AggregateFunction { func, params }) = unaliased(expr)
            else {
                return None;
            };
            let time =
                params.args.first().filter(|_| func.name() == "min" && params.filter.is_none())?;
            let time = self.value(time, input.row(&plan.input));
            let mut above =
                members.0.keys().flat_map(|need| input.facts.above(&self.terms, &need.bounds));
            (!shared.fixes(&self.terms, time.point.term)
                && above.any(|bound| bound.point.term == time.point.term))
            .then_some(time)
        })
    }

    /// Returns the needs of the groups' order. Groups come in order of first appearance, which any
    /// of their rows may decide.
    fn group_order(
        &mut self,
        input: &SymbolicRelation,
        members: &Needs,
        shared: &SharedTerms,
    ) -> Needs {
        let step = self.step(StepKind::GroupOrder, None);
        self.gather(
            &members.clone().with(&input.order),
            SeenRows { facts: &input.facts, shared },
            step,
        )
    }

    pub(super) fn distinct(&mut self, plan: &LogicalPlan) -> SymbolicRelation {
        let input = self.relation(plan);
        let keys = terms_of(&input.columns);
        let step = self.step(StepKind::Distinct, None);
        let members = needs_of(&input.columns).with(&input.rows);
        let shared = self.shared(keys.clone());
        let rows = self.gather(&members, SeenRows { facts: &input.facts, shared: &shared }, step);
        SymbolicRelation {
            rows,
            order: self.group_order(&input, &members, &shared),
            unique: Some(keys),
            sorted: None,
            ..input
        }
    }

    pub(super) fn distinct_on(&mut self, plan: &DistinctOn) -> SymbolicRelation {
        let input = self.relation(&plan.input);
        let row = input.row(&plan.input);
        let sort = plan.sort_expr.as_deref().unwrap_or_default();
        let keys = self.values(&plan.on_expr, row);
        let order = self.values(sort.iter().map(|key| &key.expr), row);
        let mut shared = self.shared(terms_of(&keys));
        let members = needs_of(keys.iter().chain(&order)).with(&input.rows);
        // Sorted, the groups are in order of their keys alone.
        let in_order = if sort.is_empty() {
            self.group_order(&input, &members, &shared)
        } else {
            needs_of(&keys)
        };
        shared.order =
            self.leading(sort, &order, &shared).and_then(|(key, value)| order_of(key, value));
        let step = self.step(StepKind::DistinctOn, None);
        let rows = self.gather(
            &members.with(&input.ties(keys.iter().chain(&order))),
            SeenRows { facts: &input.facts, shared: &shared },
            step,
        );
        let columns = self.values(&plan.select_expr, row);
        SymbolicRelation {
            columns,
            rows,
            order: in_order,
            unique: Some(terms_of(&keys)),
            sorted: None,
            ..input
        }
    }

    pub(super) fn limit(&mut self, plan: &Limit) -> SymbolicRelation {
        let input = self.relation(&plan.input);
        if plan.skip.is_none() && plan.fetch.is_none() {
            return input;
        }
        let counts = self.values(
            plan.skip.as_deref().into_iter().chain(plan.fetch.as_deref()),
            input.row(&plan.input),
        );
        let shared = SharedTerms { order: input.sorted, ..self.shared([]) };
        let step = self.step_in(StepKind::Limit, &plan.input);
        let rows = self.gather(
            &needs_of(&counts).with(&input.rows).with(&input.order),
            SeenRows { facts: &input.facts, shared: &shared },
            step,
        );
        let is_one = plan
            .fetch
            .as_deref()
            .and_then(folded)
            .is_some_and(|count| amount(&count) == Some(super::terms::ONE));
        SymbolicRelation {
            rows,
            unique: if is_one { Some(Vec::new()) } else { input.unique },
            ..input
        }
    }
}
