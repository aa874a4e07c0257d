//! DuckDB's shorthands, respelled as [`marks`](crate::marks) does for other syntax.
//!
//! ```text
//! SUMMARIZE q                          SELECT * FROM [summarize]((q))
//! (DESCRIBE q)                         (SELECT * FROM [describe]((q)))
//! doc -> 'key'                         doc #> 'key'
//! t USING SAMPLE 5                     (the five rows of t whose numbers have the least hashes)
//! ```

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, TokenWithSpan, Word};
use thence_error::{Result, query_error};

use crate::Point;
use crate::respelling::{Respelled, Tokens, depths, last, last_of, spell};
use crate::tokens::{says, says_any};

pub const SUMMARIZE: &str = "summarize";
pub const DESCRIBE: &str = "describe";

/// The function that shuffles the rows of a sample, and the column that holds its result.
pub const SAMPLE_ORDER: &str = "sample order";

/// Drops the words that change nothing here.
pub fn needless(before: &Tokens, rest: &Tokens) -> Respelled {
    let follows_as = || {
        says(last(before, 1), "AS") && says(&before[last_of(before, &["WITH", "SELECT"])..], "WITH")
    };
    let count = match () {
        () if says(rest, "MATERIALIZED (") && follows_as() => 1,
        () if says(rest, "NOT MATERIALIZED (") && follows_as() => 2,
        () if says(rest, "LATERAL")
            && says_any(&rest[1..], &["unnest (", "range (", "generate_series ("]) =>
        {
            1
        }
        () => return None,
    };
    Some((count, Vec::new()))
}

/// Respells `SUMMARIZE`, and `DESCRIBE` as a subquery.
pub fn overview(before: &Tokens, rest: &Tokens) -> Respelled {
    let is_subquery = says_any(last(before, 2), &["FROM (", "JOIN (", "AS (", "COPY ("]);
    let name = match () {
        () if says(rest, SUMMARIZE) && (is_subquery || before.is_empty()) => SUMMARIZE,
        () if says(rest, DESCRIBE) && is_subquery => DESCRIBE,
        () => return None,
    };
    let length = depths(rest).take_while(|(depth, _)| *depth >= 0).count();
    let subject = Some(&rest[1..length]).filter(|subject| !subject.is_empty())?;
    let template = match () {
        () if says_any(subject, &["SELECT", "WITH", "VALUES"]) => "SELECT * FROM # ( ( ? ) )",
        () if says(subject, "FROM") => "SELECT * FROM # ( ( SELECT * ? ) )",
        () => "SELECT * FROM # ( ( SELECT * FROM ? ) )",
    };
    Some((length, spell(template, name, &[subject], rest[0].span)))
}

/// Makes a plain name of the word in `OVER (day …)`, which sqlparser would take for a keyword.
pub fn window_name(before: &Tokens, rest: &Tokens) -> Respelled {
    let Token::Word(word) = &rest[0].token else { return None };
    let is_clause = says_any(rest, &["PARTITION", "ORDER", "ROWS", "RANGE", "GROUPS"]);
    (says(last(before, 2), "OVER (") && !is_clause).then(|| {
        let name = Word { keyword: Keyword::NoKeyword, ..word.clone() };
        (1, vec![TokenWithSpan::new(Token::Word(name), rest[0].span)])
    })
}

/// Whether this is the `->` of JSON, which sqlparser would take for a lambda's.
pub fn is_json_arrow(before: &Tokens, rest: &Tokens) -> bool {
    let [arrow, path, ..] = rest else { return false };
    let is_path = matches!(
        path.token,
        Token::SingleQuotedString(_) | Token::Number(..) | Token::Placeholder(_)
    );
    if arrow.token != Token::Arrow || !is_path {
        return false;
    }
    // A lambda follows a list, in a call of a list's function.
    let (outside, arguments) = before.split_at(last_of(before, &[]));
    let function = last(outside, 2).first().map(|name| name.to_string().to_lowercase());
    let is_of_list = function.is_some_and(|name| {
        ["list_", "array_", "any_match"].iter().any(|start| name.starts_with(start))
    });
    !(is_of_list
        && depths(arguments).any(|(depth, token)| depth == 0 && token.token == Token::Comma))
}

/// What a sample's clause asks for.
struct Sample<'a> {
    size: &'a Tokens,
    is_percent: bool,
    seed: Option<&'a Tokens>,
    /// How many tokens say so.
    length: usize,
}

/// Reads `5`, `5 ROWS`, `5%` or `5 PERCENT`, with any method and seed. All methods are alike here.
fn sample(tokens: &Tokens) -> Option<Sample<'_>> {
    const METHODS: [&str; 3] = ["reservoir", "bernoulli", "system"];
    let number =
        |at: usize| tokens.get(at..=at).filter(|token| matches!(token[0].token, Token::Number(..)));
    let is = |at: usize, words: &[&str]| says_any(tokens.get(at..).unwrap_or_default(), words);
    let mut at = usize::from(is(0, &METHODS));
    let is_enclosed = is(at, &["("]);
    at += usize::from(is_enclosed);
    let size = number(at)?;
    let is_percent =
        is(at + 1, &["PERCENT"]) || tokens.get(at + 1).is_some_and(|next| next.token == Token::Mod);
    at += 1 + usize::from(is_percent || is(at + 1, &["ROWS"])) + usize::from(is_enclosed);
    let mut seed = None;
    if is(at, &["("]) && is(at + 1, &METHODS) {
        seed = number(at + 3);
        at += if seed.is_some() { 5 } else { 3 };
    } else if is(at, &["REPEATABLE ("]) {
        seed = Some(number(at + 2)?);
        at += 4;
    }
    (tokens.get(at - 1).is_some()).then_some(Sample { size, is_percent, seed, length: at })
}

/// Respells each `USING SAMPLE` and `TABLESAMPLE`, with the relation before it, as a subquery.
pub fn respell_samples(tokens: &mut Vec<TokenWithSpan>) -> Result<()> {
    let mut at = 0;
    while at < tokens.len() {
        let (before, rest) = tokens.split_at(at);
        let words =
            if says(rest, "USING SAMPLE") { 2 } else { usize::from(says(rest, "TABLESAMPLE")) };
        let Some(sample) = (words > 0).then(|| sample(&rest[words..])).flatten() else {
            at += 1;
            continue;
        };
        let span = rest[0].span;
        let clause =
            &before[last_of(before, &["FROM", "JOIN", "ON", "WHERE", "BY", "HAVING", "QUALIFY"])..];
        let is_alone = says(clause, "FROM") || (words == 1 && says(clause, "JOIN"));
        if !is_alone
            || depths(clause).any(|(depth, token)| depth == 0 && token.token == Token::Comma)
        {
            let error = query_error("a sample is of one table, and comes straight after it");
            return Err(error.help("write FROM (query) USING SAMPLE 100").point(span));
        }
        let relation = &clause[1..];
        let alias = last(relation, 1);
        let alias = if matches!(alias, [name] if matches!(name.token, Token::Word(_))) {
            alias
        } else {
            &[]
        };
        let order = [TokenWithSpan::new(Token::make_word(SAMPLE_ORDER, Some('"')), span)];
        let no_seed = spell("0", "", &[], span);
        let test = match sample.is_percent {
            true => "WHERE ? / 1.8446744073709552e17 <= ?",
            false => "QUALIFY row_number ( ) OVER ( ORDER BY ? ) <= ?",
        };
        let template = format!(
            "( SELECT * EXCLUDE ( ? ) FROM ( SELECT * , ? ( row_number ( ) OVER ( ) , ? ) AS ? FROM ? ) {test} ) ?"
        );
        let seed = sample.seed.unwrap_or(&no_seed);
        let parts = [&order, &order, seed, &order, relation, &order, sample.size, alias];
        let respelled = spell(&template, "", &parts, span);
        let replaced = at - relation.len()..at + words + sample.length;
        at = replaced.start + respelled.len();
        tokens.splice(replaced, respelled);
    }
    Ok(())
}
