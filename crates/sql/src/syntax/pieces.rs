//! A script cut at its semicolons, for a server that answers some statements itself.

use sqlparser::tokenizer::{Location, Token};
use thence_files::Result;

use super::{tokenize, word};

pub struct StatementText {
    pub text: String,
    /// The characters before it.
    pub start: usize,
    /// Its tokens, with bare words in lower case.
    pub words: Vec<String>,
    /// The greatest n of any `$n` in it.
    pub parameters: usize,
}

pub fn pieces(text: &str) -> Result<Vec<StatementText>> {
    let tokens = tokenize(text)?;
    let mut all = Vec::new();
    let mut rest = text;
    let mut here = Location::new(1, 1);
    let mut start = 0;
    for tokens in tokens.split_inclusive(|own| own.token == Token::SemiColon) {
        let last = &tokens[tokens.len() - 1];
        let mut count = 0;
        let end = rest.find(|own| {
            let is_there = here >= last.span.end;
            if !is_there {
                here = if own == '\n' {
                    Location::new(here.line + 1, 1)
                } else {
                    Location::new(here.line, here.column + 1)
                };
                count += 1;
            }
            is_there
        });
        let own;
        (own, rest) = rest.split_at(end.unwrap_or(rest.len()));
        let words: Vec<String> =
            tokens.iter().filter(|own| own.token != Token::SemiColon).map(word).collect();
        let parameters =
            words.iter().filter_map(|own| own.strip_prefix('$')?.parse().ok()).max().unwrap_or(0);
        if !words.is_empty() {
            all.push(StatementText { text: own.to_owned(), start, words, parameters });
        }
        start += count;
    }
    Ok(all)
}
