//! The functions that a query can call: DataFusion's, ours, and DuckDB's names for both.

mod aggregates;
mod arithmetic;
mod bounded;
mod calendar;
mod casts;
mod edges;
mod epochs;
mod foreign;
mod native;
mod only;
mod script;
mod synonyms;
mod text;
mod upkeep;
mod usable;

use std::sync::{Arc, LazyLock};

use arrow::array::StringArray;
use arrow::datatypes::DataType;
use datafusion_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, Volatility, WindowUDF};
use foldhash::HashMap;

pub use self::arithmetic::{SUMMABLE, TIMES};
pub use self::casts::{IDENTITY, cast, fitted, in_words};
pub use self::edges::{Edge, WINDOW_END, WINDOW_START};
pub use self::foreign::{Caller, Foreign, foreign};
pub use self::only::ONLY;
pub use self::script::script;
pub use self::synonyms::built_in_macro;
pub use self::upkeep::{floor, partition, required};
pub use self::usable::Usable;

pub struct BuiltIn {
    pub scalar: HashMap<String, Arc<ScalarUDF>>,
    pub aggregate: HashMap<String, Arc<AggregateUDF>>,
    pub window: HashMap<String, Arc<WindowUDF>>,
    pub higher_order: HashMap<String, Arc<HigherOrderUDF>>,
}

/// A later function takes the place of an earlier one of the same name.
fn by_name<F>(
    functions: Vec<Arc<F>>,
    names: impl Fn(&F) -> (&str, &[String]),
) -> HashMap<String, Arc<F>> {
    let mut found = HashMap::default();
    for function in functions {
        let (name, aliases) = names(&function);
        found.extend(
            aliases.iter().cloned().chain([name.to_owned()]).map(|name| (name, function.clone())),
        );
    }
    found
}

fn version() -> Arc<ScalarUDF> {
    let text = concat!("thence ", env!("CARGO_PKG_VERSION"));
    let types = |given: &[DataType], _: native::Literals<'_>| {
        given.is_empty().then_some((Vec::new(), DataType::Utf8))
    };
    let native = native::Native::new("version", "nothing", types, move |call| {
        Ok(Arc::new(StringArray::from(vec![text; call.rows])))
    });
    Arc::new(native.with_any_arguments(true).into())
}

pub static BUILT_IN: LazyLock<BuiltIn> = LazyLock::new(|| {
    let mut scalar = datafusion_functions::all_default_functions();
    scalar.extend(datafusion_functions_nested::all_default_nested_functions());
    let mut scalar: Vec<_> = scalar.into_iter().map(bounded::bounded).collect();
    let ours =
        [arithmetic::functions(), calendar::functions(), epochs::functions(), text::functions()];
    scalar.extend(ours.into_iter().flatten().map(Arc::new));
    scalar.extend([casts::identity(), only::function(), version()]);
    let mut aggregate = datafusion_functions_aggregate::all_default_aggregate_functions();
    aggregate.extend(aggregates::functions().map(Arc::new));
    let window = datafusion_functions_window::all_default_window_functions();
    let higher_order = datafusion_functions_nested::all_default_higher_order_functions();
    BuiltIn {
        scalar: by_name(scalar, |f| (f.name(), f.aliases())),
        aggregate: by_name(aggregate, |f| (f.name(), f.aliases())),
        window: by_name(window, |f| (f.name(), f.aliases())),
        higher_order: by_name(higher_order, |f| (f.name(), f.aliases())),
    }
});

impl BuiltIn {
    pub fn has(&self, name: &str) -> bool {
        self.scalar.contains_key(name)
            || self.aggregate.contains_key(name)
            || self.window.contains_key(name)
            || self.higher_order.contains_key(name)
    }
}

pub fn names<'a>() -> impl Iterator<Item = &'a str> {
    let BuiltIn { scalar, aggregate, window, higher_order } = &*BUILT_IN;
    let names =
        scalar.keys().chain(aggregate.keys()).chain(window.keys()).chain(higher_order.keys());
    // Those that only the planner calls have a space in their names.
    names
        .map(String::as_str)
        .filter(|name| !name.contains(' '))
        .chain(synonyms::names().map(|name| name as &str))
}

/// Whether its value depends on more than its arguments: on chance, or on the clock.
pub fn is_volatile(function: &ScalarUDF) -> bool {
    function.signature().volatility != Volatility::Immutable
}

pub fn is_built_in(name: &str) -> bool {
    BUILT_IN.has(name)
}

pub fn is_aggregate(name: &str) -> bool {
    BUILT_IN.aggregate.contains_key(name) || synonyms::is_aggregate(name)
}
