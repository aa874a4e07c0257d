//! Replaces Postgres's names in a user's query, such as `current_user`, with the session's names
//! for them.
//!
//! The query is in our dialect, which no Postgres parser reads, so this works on its tokens. Every
//! other character stays as it was.

use sqlparser::dialect::GenericDialect;
use sqlparser::keywords::RESERVED_FOR_TABLE_ALIAS;
use sqlparser::tokenizer::{Location, Token, Tokenizer};
use thence_engine::Catalog;
use thence_error::Result;

use super::functions::{KEYWORDS, OBJECT_NUMBER};
use super::{OBJECT_TYPES, PREFIX, SCHEMAS, function_name, tables};

/// The words that begin a clause, and so end the one before.
const CLAUSES: [&str; 14] = [
    "select",
    "from",
    "where",
    "group",
    "having",
    "window",
    "qualify",
    "order",
    "limit",
    "offset",
    "union",
    "intersect",
    "except",
    "values",
];

/// The words of our dialect that may follow a table, beside those that sqlparser reserves.
const JOIN_WORDS: [&str; 7] =
    ["asof", "positional", "semi", "anti", "latest", "within", "match_condition"];

struct Word<'t> {
    token: Token,
    /// The token's name in lower case, or empty if it is not a word.
    name: String,
    /// The token as it is written, but in lower case. A quoted name has its quotes.
    text: String,
    /// The token's original text, with the spaces and comments after it.
    source: &'t str,
    /// The clause that the token is directly in, with no bracket between.
    clause: &'static str,
}

/// Tokenizes a query. Returns the text before the first word, and the words.
fn words(text: &str) -> Option<(&str, Vec<Word<'_>>)> {
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize_with_location().ok()?;
    let tokens: Vec<_> =
        tokens.into_iter().filter(|token| !matches!(token.token, Token::Whitespace(_))).collect();
    let mut starts = Vec::new();
    let mut here = Location::new(1, 1);
    for (offset, character) in text.char_indices() {
        if tokens.get(starts.len()).is_some_and(|token| token.span.start == here) {
            starts.push(offset);
        }
        here = match character {
            '\n' => Location::new(here.line + 1, 1),
            _ => Location::new(here.line, here.column + 1),
        };
    }
    starts.resize(tokens.len() + 1, text.len());
    let mut words = Vec::<Word>::new();
    let mut clauses = vec![""];
    for (token, ends) in tokens.into_iter().map(|token| token.token).zip(starts.windows(2)) {
        let written = token.to_string().to_lowercase();
        let before = |distance: usize| {
            words.len().checked_sub(distance).map_or("", |index| &*words[index].text)
        };
        let is_keyword =
            before(1) != "." && !(before(1) == "distinct" && ["is", "not"].contains(&before(2)));
        let clause = *clauses.last()?;
        match (&*written, CLAUSES.iter().find(|clause| **clause == written)) {
            ("(" | "[" | "{", _) => clauses.push(""),
            (")" | "]" | "}", _) => _ = clauses.pop(),
            (_, Some(begun)) if is_keyword => *clauses.last_mut()? = begun,
            _ => {}
        }
        let name =
            if let Token::Word(word) = &token { word.value.to_lowercase() } else { String::new() };
        words.push(Word { token, name, text: written, source: &text[ends[0]..ends[1]], clause });
    }
    Some((&text[..starts[0]], words))
}

struct Query<'q> {
    words: &'q [Word<'q>],
    catalog: &'q Catalog,
    /// The keywords that are left as columns.
    columns: &'q [&'q str],
}

impl Query<'_> {
    fn text(&self, index: usize) -> &str {
        self.words.get(index).map_or("", |word| &word.text)
    }

    fn before(&self, index: usize) -> &str {
        index.checked_sub(1).map_or("", |index| self.text(index))
    }

    /// Whether a `WITH` defines this name.
    fn defines(&self, name: &str) -> bool {
        let is_defined = |index: usize| {
            ["with", "recursive", ","].contains(&self.before(index))
                && self.words[index].clause.is_empty()
        };
        (0..self.words.len()).any(|index| self.words[index].name == name && is_defined(index))
    }

    /// The index after the bracket that closes the one at `open`.
    fn after_brackets(&self, open: usize) -> usize {
        let mut depth = 0;
        let length = self.words[open..].iter().position(|word| {
            depth += i32::from(word.text == "(") - i32::from(word.text == ")");
            depth == 0
        });
        length.map_or(self.words.len(), |length| open + length + 1)
    }

    /// Whether the words in `start..end` are a whole item of a `SELECT`, with no alias.
    fn is_item(&self, start: usize, end: usize) -> bool {
        self.words[start].clause == "select"
            && ["select", "distinct", ","].contains(&self.before(start))
            && (["", ",", ")", ";"].contains(&self.text(end)) || CLAUSES.contains(&self.text(end)))
    }

    fn is_table(&self, index: usize) -> bool {
        self.words[index].clause == "from" && ["from", "join", ","].contains(&self.before(index))
    }

    fn is_alias(&self, index: usize) -> bool {
        matches!(self.words.get(index), Some(Word { token: Token::Word(word), text, .. })
            if !RESERVED_FOR_TABLE_ALIAS.contains(&word.keyword) && !JOIN_WORDS.contains(&&**text))
    }

    /// Returns the replacement for the name that starts at `start`, if that name is Postgres's.
    fn change(&self, start: usize) -> Result<Option<Replacement>> {
        let first = &self.words[start];
        let has_schema = SCHEMAS.contains(&&*first.name) && self.text(start + 1) == ".";
        let (schema, last) = if has_schema { (&*first.name, start + 2) } else { ("", start) };
        let Some(Word { name, text, .. }) = self.words.get(last) else { return Ok(None) };
        let end = last + 1;
        let change = |text: String| Replacement { end, text, alias: None };
        let call = |text: String, after: usize| Replacement {
            alias: self.is_item(start, after).then(|| (after, name.clone())),
            ..change(text)
        };
        Ok(if self.before(start) == "." {
            None
        } else if let (Token::SingleQuotedString(_), "=", "::") =
            (&first.token, self.before(start), self.text(end))
            && OBJECT_TYPES.contains(&self.text(end + 1))
        {
            let text =
                format!("{PREFIX}{OBJECT_NUMBER}({}, '{}')", first.source, self.text(end + 1));
            Some(Replacement { end: end + 2, text, alias: None })
        } else if name.is_empty() {
            None
        } else if has_schema
            && (["::", "as"].contains(&self.before(start)) || self.text(end) == ".")
        {
            Some(change(text.clone()))
        } else if self.text(end) == "(" {
            let function = function_name(schema, name, self.catalog)?;
            let function = function.filter(|_| has_schema || !self.defines(name));
            function.map(|function| match self.before(start) {
                // These name a table and its columns.
                "as" | ")" if !has_schema => change(text.clone()),
                _ => call(function, self.after_brackets(end)),
            })
        } else if self.is_table(start)
            && (has_schema || name.starts_with("pg_") && !self.defines(name))
        {
            tables::resolve(schema, name, self.catalog)?.map(|table| Replacement {
                alias: (!self.is_alias(end)).then(|| (end, name.clone())),
                ..change(table.view.clone())
            })
        } else if KEYWORDS.contains(&&**text)
            && !self.columns.contains(&&**text)
            && self.before(start) != "as"
        {
            Some(call(format!("{PREFIX}{name}()"), end))
        } else {
            None
        })
    }
}

/// The replacement for some words.
struct Replacement {
    /// The index after the last word that is replaced.
    end: usize,
    text: String,
    /// The index of the word before which an alias goes, and the name that Postgres would give.
    alias: Option<(usize, String)>,
}

/// Replaces Postgres's names in `text`. `columns` are the keywords to leave alone. Text that cannot
/// be tokenized is left for the engine to refuse.
pub fn replace(text: &str, catalog: &Catalog, columns: &[&str]) -> Result<String> {
    let Some((lead, words)) = words(text) else { return Ok(text.to_owned()) };
    let query = Query { words: &words, catalog, columns };
    let mut replaced = lead.to_owned();
    let mut aliases = Vec::new();
    let mut index = 0;
    while index < words.len() {
        if let Some(Replacement { end, text, alias }) = query.change(index)? {
            replaced.extend([&*text, " "]);
            aliases.extend(alias);
            index = end;
        } else {
            replaced.push_str(words[index].source);
            index += 1;
        }
        // The line break ends any comment.
        if let Some((_, alias)) = aliases.pop_if(|alias| alias.0 == index) {
            replaced.push_str(&format!("\nAS \"{}\" ", alias.replace('"', "\"\"")));
        }
    }
    Ok(replaced)
}
