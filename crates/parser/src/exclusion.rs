//! A window frame's `EXCLUDE` clause, which neither sqlparser nor DataFusion has a place for.
//!
//! Among the tokens, it becomes a [mark](crate::marks) around the frame's start:
//!
//! ```text
//! ROWS 3 PRECEDING EXCLUDE TIES      ROWS [exclude]('TIES', 'PRECEDING', 3) PRECEDING
//! ```
//!
//! In a plan it is a constant key of the window's `PARTITION BY`, which divides no rows.

use sqlparser::tokenizer::Token;

use crate::respelling::{Respelled, Tokens, depths, last_of, spell};
use crate::tokens::{says, says_any};

pub(crate) const EXCLUDE: &str = "exclude";

/// Which rows around its own a row's frame leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    CurrentRow,
    /// The row and its peers.
    Group,
    /// The row's peers, but not the row.
    Ties,
}

impl Exclusion {
    pub(crate) const ALL: [Self; 3] = [Self::CurrentRow, Self::Group, Self::Ties];

    pub(crate) fn words(self) -> &'static str {
        ["CURRENT ROW", "GROUP", "TIES"][self as usize]
    }

    /// The partition key that stands for it. No query has a text that ends so.
    pub(crate) fn key(self) -> String {
        format!("EXCLUDE {}\u{ffff}", self.words())
    }

    /// Returns the exclusion that a constant partition key stands for, if any.
    pub fn of_key(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|exclusion| exclusion.key() == text)
    }
}

/// Respells the frame at the start of `rest`, if it ends with an `EXCLUDE` clause.
pub(crate) fn respell(before: &Tokens, rest: &Tokens) -> Respelled {
    if !says_any(rest, &["ROWS", "RANGE", "GROUPS"]) || last_of(before, &[]) == 0 {
        return None;
    }
    let inside = || depths(rest).take_while(|(depth, _)| *depth >= 0).enumerate();
    let find = |words: &[&str]| {
        let mut outer = inside().filter(|(_, (depth, _))| *depth == 0).map(|(at, _)| at);
        outer.find(|&at| says_any(&rest[at..], words))
    };
    let first = 1 + usize::from(says(&rest[1..], "BETWEEN"));
    let side = find(&["PRECEDING", "FOLLOWING", "CURRENT ROW"]).filter(|&side| side >= first)?;
    let clause = find(&["EXCLUDE"]).filter(|&clause| clause > side)?;
    let end = inside().count();
    let is_whole = |words: &str| {
        says(&rest[clause + 1..], words) && clause + 1 + words.split(' ').count() == end
    };
    // A column may be called `rows` or `range`, and come before the frame.
    let is_frame = !rest[1..side]
        .iter()
        .any(|token| says_any(std::slice::from_ref(token), &["ROWS", "RANGE", "GROUPS"]));
    if !is_frame {
        return None;
    } else if is_whole("NO OTHERS") {
        return Some((end, rest[..clause].to_vec()));
    }
    let exclusion = Exclusion::ALL.into_iter().find(|exclusion| is_whole(exclusion.words()))?;
    let text = |words: String| {
        let mut token = rest[side].clone();
        token.token = Token::SingleQuotedString(words);
        [token]
    };
    let is_current = says(&rest[side..], "CURRENT");
    let offset =
        Some(&rest[first..side]).filter(|_| !is_current && !says(&rest[first..], "UNBOUNDED"));
    let kinds = [exclusion.words().to_owned(), rest[side].to_string().to_uppercase()].map(text);
    let after = &rest[side + 1 + usize::from(is_current)..clause];
    let respelled = match offset {
        Some(offset) => spell(
            "? # ( ? , ? , ? ) PRECEDING ?",
            EXCLUDE,
            &[&rest[..first], &kinds[0], &kinds[1], offset, after],
            rest[clause].span,
        ),
        None => spell(
            "? # ( ? , ? ) PRECEDING ?",
            EXCLUDE,
            &[&rest[..first], &kinds[0], &kinds[1], after],
            rest[clause].span,
        ),
    };
    Some((end, respelled))
}
