//! The names that the binder gives to relations, so as to know them when DataFusion hands them back.

use sqlparser::ast::Ident;
use sqlparser::tokenizer::Span;

/// A name in square brackets, which no user can type.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InternalName {
    /// A query that the binder has yet to see.
    Query,
    /// The same, for a query whose body may be [hidden](super::hiding::hidden).
    RestoredQuery,
    /// A relation that the binder has planned already.
    Planned,
}

impl InternalName {
    fn text(self) -> &'static str {
        match self {
            Self::Query => "query",
            Self::RestoredQuery => "restored query",
            Self::Planned => "planned",
        }
    }

    pub fn at(self, span: Span) -> Ident {
        Ident::with_quote_and_span('[', span, self.text())
    }

    pub fn of(ident: &Ident) -> Option<Self> {
        let mut all = [Self::Query, Self::RestoredQuery, Self::Planned].into_iter();
        all.find(|name| ident.quote_style == Some('[') && ident.value == name.text())
    }
}
