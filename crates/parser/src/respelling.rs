//! What the rules that respell tokens share. See [`marks`](crate::marks).

use sqlparser::ast::Ident;
use sqlparser::tokenizer::{Span, Token, TokenWithSpan};

use crate::tokens::{says_any, tokenize};

pub type Tokens = [TokenWithSpan];

/// How many tokens to replace, and their replacement. `None` if a rule does not apply.
pub type Respelled = Option<(usize, Vec<TokenWithSpan>)>;

/// Returns the name of a mark, or `None` for an ordinary identifier.
pub fn name_of(ident: &Ident) -> Option<&str> {
    (ident.quote_style == Some('[')).then_some(&ident.value)
}

/// Pairs each token with the number of brackets that are open around it.
pub fn depths(tokens: &Tokens) -> impl Iterator<Item = (isize, &TokenWithSpan)> {
    use Token::{LBrace, LBracket, LParen, RBrace, RBracket, RParen};
    tokens.iter().scan(0, |depth, token| {
        *depth -= isize::from(matches!(token.token, RParen | RBracket | RBrace));
        let around = *depth;
        *depth += isize::from(matches!(token.token, LParen | LBracket | LBrace));
        Some((around, token))
    })
}

/// The last `count` tokens, or as many as there are.
pub fn last(tokens: &Tokens, count: usize) -> &Tokens {
    &tokens[tokens.len().saturating_sub(count)..]
}

/// Turns `template` into tokens. Each `?` stands for the next of `parts`, and `#` for the mark
/// called `name`.
pub fn spell(template: &str, name: &str, parts: &[&Tokens], span: Span) -> Vec<TokenWithSpan> {
    let mut parts = parts.iter();
    let piece = |piece: &str| match piece {
        "?" => parts.next().expect("a part for each ?").to_vec(),
        "#" => vec![TokenWithSpan::new(Token::make_word(name, Some('[')), span)],
        _ => vec![TokenWithSpan::new(tokenize(piece).expect("a token").remove(0).token, span)],
    };
    template.split(' ').flat_map(piece).collect()
}

/// Returns the index of the last of `words` at the same depth of parentheses as the end of
/// `before`. If there is none, returns the index at which the enclosing parentheses' contents
/// begin.
pub fn last_of(before: &Tokens, words: &[&str]) -> usize {
    let mut depth = 0;
    for at in (0..before.len()).rev() {
        match before[at].token {
            Token::RParen => depth += 1,
            Token::LParen if depth == 0 => return at + 1,
            Token::LParen => depth -= 1,
            _ if depth == 0 && says_any(&before[at..], words) => return at,
            _ => {}
        }
    }
    0
}
