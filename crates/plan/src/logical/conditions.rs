//! Sorts the conditions of a join by what can be done with them.

use datafusion_common::DFSchema;
use datafusion_expr::utils::{disjunction, split_binary};
use datafusion_expr::{Between, BinaryExpr, Expr, Join, Operator, binary_expr};
use thence_functions::as_tentative;

use super::KeyPair;

/// Which of a join's inputs an expression refers to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SidesRead {
    Neither,
    Left,
    Right,
    Both,
}

impl SidesRead {
    /// Any column that is not in `left` is taken to be the right side's.
    pub fn by(expr: &Expr, left: &DFSchema) -> Self {
        let columns = expr.column_refs();
        let of_left = columns.iter().filter(|column| left.has_column(column)).count();
        match (of_left > 0, of_left < columns.len()) {
            (false, false) => Self::Neither,
            (true, false) => Self::Left,
            (false, true) => Self::Right,
            (true, true) => Self::Both,
        }
    }

    pub fn has_left(self) -> bool {
        matches!(self, Self::Left | Self::Both)
    }

    pub fn has_right(self) -> bool {
        matches!(self, Self::Right | Self::Both)
    }
}

/// How a bound compares a right value with a left one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comparison {
    /// Whether the right value must be below the left one, and not above.
    pub is_upper: bool,
    pub is_strict: bool,
}

/// An inequality between an expression of each side.
#[derive(Clone, Debug, PartialEq)]
pub struct RangeBound {
    pub left: Expr,
    pub right: Expr,
    pub comparison: Comparison,
    /// The tests of one side under which the bound holds in any case, as `until IS NULL` does in
    /// `until IS NULL OR day < until`.
    pub left_waiver: Option<Expr>,
    pub right_waiver: Option<Expr>,
}

impl RangeBound {
    pub(super) fn new(left: Expr, right: Expr, comparison: Comparison) -> Self {
        Self { left, right, comparison, left_waiver: None, right_waiver: None }
    }

    /// Returns the two bounds that together say what `key` does, unless its nulls match.
    pub fn of_key(key: &KeyPair) -> Option<[Self; 2]> {
        let bound = |is_upper| {
            Self::new(
                key.left.clone(),
                key.right.clone(),
                Comparison { is_upper, is_strict: false },
            )
        };
        (!key.nulls_match).then(|| [true, false].map(bound))
    }

    pub fn has_waiver(&self) -> bool {
        self.left_waiver.is_some() || self.right_waiver.is_some()
    }

    pub fn test(&self) -> Expr {
        let op = match self.comparison {
            Comparison { is_upper: true, is_strict: true } => Operator::Lt,
            Comparison { is_upper: true, is_strict: false } => Operator::LtEq,
            Comparison { is_upper: false, is_strict: true } => Operator::Gt,
            Comparison { is_upper: false, is_strict: false } => Operator::GtEq,
        };
        let waivers = self.left_waiver.iter().chain(&self.right_waiver).cloned();
        waivers.fold(binary_expr(self.right.clone(), op, self.left.clone()), Expr::or)
    }
}

impl KeyPair {
    pub fn test(&self) -> Expr {
        let op = if self.nulls_match { Operator::IsNotDistinctFrom } else { Operator::Eq };
        binary_expr(self.left.clone(), op, self.right.clone())
    }

    pub fn of_join(join: &Join) -> Vec<Self> {
        let nulls_match = join.null_equality == datafusion_common::NullEquality::NullEqualsNull;
        let pair = |(left, right): &(Expr, Expr)| Self {
            left: left.clone(),
            right: right.clone(),
            nulls_match,
        };
        join.on.iter().map(pair).collect()
    }
}

/// Returns every condition of a join.
pub(super) fn tests_of(join: &Join) -> Vec<Expr> {
    KeyPair::of_join(join).iter().map(KeyPair::test).chain(join.filter.clone()).collect()
}

/// Conditions that must all hold of a pair of rows.
#[derive(Clone, Default)]
pub struct Conditions {
    pub keys: Vec<KeyPair>,
    /// Those whose left expression is the most common come first, so that one order of the left
    /// rows serves as many as it can.
    pub bounds: Vec<RangeBound>,
    pub of_left: Vec<Expr>,
    /// The tests of the right side alone, and the constant ones.
    pub of_right: Vec<Expr>,
    /// The tests that only trying a pair can settle.
    pub others: Vec<Expr>,
}

impl Conditions {
    /// Sorts `tests`, in which any column that is not in `left` is the right side's.
    pub fn of<'e>(tests: impl IntoIterator<Item = &'e Expr>, left: &DFSchema) -> Self {
        let mut sorted = Self::default();
        for test in tests {
            sorted.add(&test.clone().unalias_nested().data, left);
        }
        let lefts: Vec<Expr> = sorted.bounds.iter().map(|bound| bound.left.clone()).collect();
        let others = |bound: &RangeBound| lefts.iter().filter(|left| **left != bound.left).count();
        sorted.bounds.sort_by_cached_key(others);
        sorted
    }

    fn add(&mut self, test: &Expr, left: &DFSchema) {
        match (test, SidesRead::by(test, left)) {
            (Expr::BinaryExpr(BinaryExpr { left: first, op: Operator::And, right: second }), _) => {
                self.add(first, left);
                self.add(second, left);
            }
            _ if test.is_volatile() => self.others.push(test.clone()),
            (_, SidesRead::Left) => self.of_left.push(test.clone()),
            (_, SidesRead::Right | SidesRead::Neither) => self.of_right.push(test.clone()),
            (Expr::Between(Between { expr, negated: false, low, high }), _) => {
                self.add(&(**expr).clone().gt_eq((**low).clone()), left);
                self.add(&(**expr).clone().lt_eq((**high).clone()), left);
            }
            _ => match (key(test, left), waived_bound(as_tentative(test).unwrap_or(test), left)) {
                (Some(key), _) => self.keys.push(key),
                (_, Some(bound)) => self.bounds.push(bound),
                _ => self.others.push(test.clone()),
            },
        }
    }

    /// Returns every test but those of the right side alone.
    pub fn of_pairs(&self) -> Vec<Expr> {
        (self.keys.iter().map(KeyPair::test))
            .chain(self.bounds.iter().map(RangeBound::test))
            .chain(self.of_left.iter().chain(&self.others).cloned())
            .collect()
    }
}

/// If `test` compares the two sides, returns it as the right operand, the operator and the left one.
fn across(test: &Expr, left: &DFSchema) -> Option<(Expr, Operator, Expr)> {
    if let Expr::Not(inner) = test {
        let (right, op, left) = across(inner, left)?;
        return Some((right, op.negate()?, left));
    }
    let Expr::BinaryExpr(BinaryExpr { left: first, op, right: second }) = test else { return None };
    match [first, second].map(|operand| SidesRead::by(operand, left)) {
        [SidesRead::Right, SidesRead::Left] => Some(((**first).clone(), *op, (**second).clone())),
        [SidesRead::Left, SidesRead::Right] => {
            Some(((**second).clone(), op.swap()?, (**first).clone()))
        }
        _ => None,
    }
}

fn key(test: &Expr, left: &DFSchema) -> Option<KeyPair> {
    let (right, op, left) = across(test, left)?;
    let nulls_match = op == Operator::IsNotDistinctFrom;
    (nulls_match || op == Operator::Eq).then_some(KeyPair { left, right, nulls_match })
}

fn waived_bound(test: &Expr, left: &DFSchema) -> Option<RangeBound> {
    let choices = split_binary(test, Operator::Or);
    let reading = |wanted: &'static [SidesRead]| {
        choices.iter().filter(move |choice| wanted.contains(&SidesRead::by(choice, left)))
    };
    let [comparison] = reading(&[SidesRead::Both]).collect::<Vec<_>>()[..] else { return None };
    let (right_value, op, left_value) = across(comparison, left)?;
    let comparison = match op {
        Operator::Lt | Operator::LtEq => {
            Comparison { is_upper: true, is_strict: op == Operator::Lt }
        }
        Operator::Gt | Operator::GtEq => {
            Comparison { is_upper: false, is_strict: op == Operator::Gt }
        }
        _ => return None,
    };
    let any_of = |wanted| disjunction(reading(wanted).map(|&choice| choice.clone()));
    Some(RangeBound {
        left_waiver: any_of(&[SidesRead::Left]),
        right_waiver: any_of(&[SidesRead::Right, SidesRead::Neither]),
        ..RangeBound::new(left_value, right_value, comparison)
    })
}
