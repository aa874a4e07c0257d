//! Refuses a statement whose syntax tree would be too deep to walk.

use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Query, Visit, Visitor};
use sqlparser::tokenizer::{Token, TokenWithSpan};
use thence_error::{Error, ErrorKind, Result};

use crate::Point;
use crate::limits::{EXPRESSION_DEPTH, NESTING, RELATIONS, TOKENS};
use crate::marks::SET_OPERATORS;
use crate::tokens::says_any;

/// The most tokens in one chain of operators. It is generous for the tokens of each operand, since
/// [`check_depth`] counts the operators themselves.
const CHAIN: usize = 10 * EXPRESSION_DEPTH;

/// The tokens inside one pair of brackets, or one `CASE`.
#[derive(Default)]
struct Level {
    /// The number of tokens since the last one that ends any expression.
    run: usize,
    /// The longest chain in brackets among those tokens.
    inner: usize,
    longest: usize,
    is_case: bool,
}

pub fn check(tokens: &[TokenWithSpan]) -> Result<()> {
    use Token::{Comma, LBrace, LBracket, LParen, RBrace, RBracket, RParen};
    if tokens.len() > TOKENS {
        let error = Error::new(ErrorKind::Limit, format!("a statement has over {TOKENS} tokens"));
        return Err(error.help("put the values in a file, and read that").point(tokens[0].span));
    }
    let mut level = Level::default();
    let mut around = Vec::new();
    let mut sets = 0;
    for (at, TokenWithSpan { token, span }) in tokens.iter().enumerate() {
        let is = |word| says_any(&tokens[at..], &[word]);
        let is_set = says_any(&tokens[at..], &SET_OPERATORS);
        sets += usize::from(is_set || is("JOIN"));
        match token {
            _ if matches!(token, LParen | LBracket | LBrace) || is("CASE") => {
                around.push(std::mem::take(&mut level))
            }
            _ if matches!(token, RParen | RBracket | RBrace) || (is("END") && level.is_case) => {
                let inner = std::mem::replace(&mut level, around.pop().unwrap_or_default()).longest;
                level.run += 1;
                level.inner = level.inner.max(inner);
            }
            _ if is_set || *token == Comma || is("WHEN") || is("JOIN") => {
                level.run = 0;
                level.inner = 0;
            }
            _ => level.run += 1,
        }
        level.is_case |= is("WHEN");
        level.longest = level.longest.max(level.run + level.inner);
        if around.iter().filter(|outer| !outer.is_case).count() > NESTING
            || around.len() > EXPRESSION_DEPTH
        {
            return Err(crate::limits::too_deep().point(*span));
        } else if level.longest > CHAIN {
            return Err(crate::limits::too_many_operators().point(*span));
        } else if sets > RELATIONS {
            return Err(crate::limits::too_many_relations().point(*span));
        }
    }
    Ok(())
}

/// Counts the expressions around the one that is being visited.
struct Depth(usize);

impl Visitor for Depth {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 += 1;
        if self.0 > EXPRESSION_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.0 -= 1;
        ControlFlow::Continue(())
    }
}

/// Refuses a query with an expression that is too deep. This walk stops at the limit, so no later
/// one has to.
pub fn check_depth(query: &Query) -> Result<()> {
    match query.visit(&mut Depth(0)) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(()) => Err(crate::limits::too_many_operators()),
    }
}
