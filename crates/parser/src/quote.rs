//! A script's text, and quotations from it that can be shown long after it was parsed.

use std::sync::{Arc, OnceLock};

use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan};
use thence_error::{Error, Position};

use crate::Point;
use crate::tokens::{says, tokenize};

/// The most characters of a quote that stand inside a sentence.
const WORDS: usize = 70;

/// The source text of a script.
#[derive(Clone, Debug, Default)]
pub struct ScriptText {
    /// The file that the script came from, or another name to show for it.
    pub name: String,
    pub text: String,
    /// The folder that the script's relative paths start from, if not the current one.
    pub folder: Option<std::path::PathBuf>,
    /// Each parameter's span, and its value as SQL.
    pub values: Vec<(Span, String)>,
    /// The tokens of `text`, kept from the first quote since a proof may have thousands.
    pub tokens: OnceLock<Vec<TokenWithSpan>>,
}

impl ScriptText {
    /// Returns the text of a span, with values in place of its parameters.
    pub fn spell(&self, Span { start, end }: Span) -> String {
        let mut values = self.values.iter().skip_while(|(span, _)| span.start < start).peekable();
        let mut spelled = String::new();
        let lines = (1..=end.line)
            .zip(self.text.split_inclusive('\n'))
            .skip(start.line.saturating_sub(1) as usize);
        let characters = lines.flat_map(|(line, text)| {
            (1..)
                .zip(text.chars())
                .map(move |(column, character)| (Location::new(line, column), character))
        });
        let mut from = start;
        for (location, character) in characters.take_while(|(location, _)| *location < end) {
            if let Some((span, value)) = values.next_if(|(span, _)| span.start == location) {
                spelled += value;
                from = span.end;
            }
            spelled.extend((location >= from).then_some(character));
        }
        spelled
    }

    /// Adds the line that an error points at.
    pub fn quote(&self, mut error: Error) -> Error {
        let Some(excerpt) = error.place.excerpt.as_mut().filter(|_| error.place.file.is_none())
        else {
            return error;
        };
        let line = excerpt.line;
        excerpt.text = self.text.lines().nth(line as usize - 1).unwrap_or_default().to_owned();
        error.in_file(&self.name).at(Position::Line(line))
    }
}

/// A span of a script, which a message can quote or underline.
#[derive(Clone, Debug)]
pub struct Quote {
    pub text: Arc<ScriptText>,
    pub span: Span,
    /// A name in single quotes. sqlparser gives no span for one, so it is searched for in the text.
    pub string: Option<String>,
}

impl Quote {
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.text, &other.text)
            && (self.span, &self.string) == (other.span, &other.string)
    }

    /// Points an error at the quoted text.
    pub fn underline(&self, error: Error) -> Error {
        self.text.quote(error.point(self.whole()))
    }

    /// Returns the quoted text, on one line and cut short if need be.
    pub fn words(&self) -> String {
        let Span { start, end } = self.whole();
        let lines = (1..=end.line).zip(self.text.text.lines()).skip_while(|(n, _)| *n < start.line);
        let mut words = Vec::new();
        for (number, line) in lines {
            let from = if number == start.line { start.column as usize - 1 } else { 0 };
            let to = if number == end.line { end.column as usize - 1 } else { usize::MAX };
            let piece: String = line.chars().take(to).skip(from).collect();
            words.extend(piece.split_whitespace().map(str::to_owned));
        }
        let words = words.join(" ");
        match words.char_indices().nth(WORDS) {
            Some((end, _)) => format!("{}…", &words[..end]),
            None => words,
        }
    }

    /// Returns the span widened to the whole expression. sqlparser's spans leave out closing
    /// parentheses and the clauses after a call.
    fn whole(&self) -> Span {
        let tokens = self.text.tokens.get_or_init(|| tokenize(&self.text.text).unwrap_or_default());
        let mut first = tokens.partition_point(|token| token.span.start < self.span.start);
        if self.span.start.line == 0 || first == tokens.len() {
            let string = self.string.clone().map(Token::SingleQuotedString);
            return tokens
                .iter()
                .find(|token| Some(&token.token) == string.as_ref())
                .map_or(self.span, |token| token.span);
        }
        first -= usize::from(first > 0 && says(&tokens[first - 1..], "LIMIT"));
        let mut next = first;
        let mut depth = 0;
        while let Some(TokenWithSpan { token, span }) = tokens.get(next) {
            let before = &tokens[next.saturating_sub(1)..];
            let rest = &tokens[next..];
            let follows_call = before[0].token == Token::RParen || says(before, "NULLS");
            let goes_on = (*token == Token::LParen && matches!(before[0].token, Token::Word(_)))
                || (follows_call
                    && ["OVER", "FILTER (", "IGNORE NULLS"].iter().any(|w| says(rest, w)))
                || ["OVER", "IGNORE NULLS"].iter().any(|words| says(before, words));
            if span.start >= self.span.end && depth <= 0 && !goes_on {
                break;
            }
            depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
            if depth < 0 {
                // The span began inside a parenthesis, as in `CAST(x AS DATE) > y`.
                first = tokens[..first]
                    .iter()
                    .rposition(|token| token.token == Token::LParen)
                    .unwrap_or(first);
                first -= usize::from(
                    first > 0
                        && tokens[first - 1].span.end == tokens[first].span.start
                        && matches!(tokens[first - 1].token, Token::Word(_)),
                );
                depth = 0;
            }
            next += 1;
        }
        tokens[first].span.union(&tokens[next.max(first + 1) - 1].span)
    }
}
