//! Names that Postgres's clients add to a statement, and that change nothing in it.

use sqlparser::ast::ObjectName;

/// Whether this is the one schema, which holds every table and view.
pub fn is_default_schema(name: &str) -> bool {
    name.eq_ignore_ascii_case("public")
}

/// Whether a collation compares text by its bytes, as thence always does.
pub fn is_bytewise(collation: &ObjectName) -> bool {
    let name = collation.0.last().and_then(|part| part.as_ident());
    name.is_some_and(|name| matches!(&*name.value.to_lowercase(), "default" | "c" | "posix"))
}
