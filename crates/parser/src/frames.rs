//! Reads the mark that [`exclusion`](crate::exclusion) leaves in a window's frame.

use sqlparser::ast::{Expr, FunctionArg, Value, WindowFrameBound, WindowSpec};

use crate::exclusion::{EXCLUDE, Exclusion};
use crate::respelling::name_of;
use crate::terms;

/// Moves the `EXCLUDE` clause, if `window` has one, from its frame to the end of its partition keys.
pub fn move_exclusion_to_keys(window: &mut WindowSpec) -> Option<Exclusion> {
    let frame = window.window_frame.as_mut()?;
    let WindowFrameBound::Preceding(Some(mark)) = &frame.start_bound else { return None };
    let (_, arguments) = terms::as_call(mark).filter(|(name, _)| name_of(name) == Some(EXCLUDE))?;
    let [words, side, offset @ ..] = arguments else { return None };
    let is = |argument: &FunctionArg, words: &str| argument.to_string() == format!("'{words}'");
    let exclusion = Exclusion::ALL.into_iter().find(|exclusion| is(words, exclusion.words()))?;
    let offset = offset.first().and_then(terms::plain).cloned().map(Box::new);
    frame.start_bound = match side {
        _ if is(side, "PRECEDING") => WindowFrameBound::Preceding(offset),
        _ if is(side, "FOLLOWING") => WindowFrameBound::Following(offset),
        _ => WindowFrameBound::CurrentRow,
    };
    // DataFusion would drop a bare constant.
    let key = Expr::value(Value::SingleQuotedString(exclusion.key()));
    window.partition_by.push(Expr::Nested(Box::new(key)));
    Some(exclusion)
}
