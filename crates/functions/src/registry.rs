//! Every built-in function, by name.

use std::sync::{Arc, LazyLock};

use arrow::array::StringArray;
use arrow::datatypes::DataType;
use datafusion_expr::{AggregateUDF, HigherOrderUDF, ScalarUDF, Volatility, WindowUDF};
use foldhash::{HashMap, HashSet};
use thence_parser::Macro;

use crate::{
    aggregates, arithmetic, attempts, buckets, business_days, calendar, casts, comparisons, decay,
    declared, differences, epochs, formatting, hashing, json, lists, mathematics, means, native,
    now, only, partials, parts, patterns, prepared, ranks, scaling, statistics, synonyms, text,
    time_formats, to_json,
};

/// The built-in functions of each kind, keyed by name and by alias.
pub struct BuiltIn {
    pub scalar: HashMap<String, Arc<ScalarUDF>>,
    pub aggregate: HashMap<String, Arc<AggregateUDF>>,
    pub window: HashMap<String, Arc<WindowUDF>>,
    pub higher_order: HashMap<String, Arc<HigherOrderUDF>>,
    /// The names that a user's function may take, since no rule of the planner relies on them. A
    /// new function belongs here, so that it breaks no program that has defined its name.
    yielding: HashSet<String>,
}

/// Indexes functions by name and alias. A later function replaces an earlier one of the same name,
/// under all its aliases.
fn by_name<F>(
    functions: Vec<Arc<F>>,
    names: impl Fn(&F) -> (&str, &[String]),
) -> HashMap<String, Arc<F>> {
    let mut found = HashMap::default();
    let mut aliases = Vec::new();
    for function in &functions {
        let (name, others) = names(function);
        aliases.extend(others.iter().map(|alias| (alias, name)));
        found.insert(name.to_owned(), function.clone());
    }
    for (alias, name) in aliases {
        let function = found[name].clone();
        found.entry(alias.clone()).or_insert(function);
    }
    found
}

/// DataFusion's functions that are not offered. Some tell of its own scans or of types that thence
/// lacks, and the rest turn their arguments into text, so that [`synonyms`] has them instead.
const LEFT_OUT: [&str; 9] = [
    "arrow_field",
    "arrow_metadata",
    "with_metadata",
    "file_row_index",
    "input_file_name",
    "union_extract",
    "union_tag",
    "nvl",
    "nvl2",
];

fn version() -> Arc<ScalarUDF> {
    let text = concat!("thence ", env!("CARGO_PKG_VERSION"));
    let types = |given: &[DataType], _: native::Literals<'_>| {
        given.is_empty().then_some((Vec::new(), DataType::Utf8))
    };
    let native = native::Native::new("version", "nothing", types, move |call| {
        Ok(Arc::new(StringArray::from(vec![text; call.rows])))
    });
    Arc::new(native.with_any_arguments(Volatility::Immutable).into())
}

pub static BUILT_IN: LazyLock<BuiltIn> = LazyLock::new(|| {
    let mut scalar = datafusion_functions::all_default_functions();
    scalar.extend(datafusion_functions_nested::all_default_nested_functions());
    scalar.retain(|function| !LEFT_OUT.contains(&function.name()));
    let ours = [
        arithmetic::functions(),
        buckets::functions(),
        calendar::functions(),
        casts::functions(),
        comparisons::functions(),
        epochs::functions(),
        scaling::functions(),
        lists::functions(),
        mathematics::functions(),
        partials::functions(),
        parts::functions(),
        patterns::functions(),
        text::functions(),
        time_formats::functions(),
        vec![now::function()],
    ];
    let further = [
        vec![attempts::function()],
        business_days::functions(),
        differences::functions(),
        formatting::functions(),
        hashing::functions(),
        json::functions(),
        to_json::functions(),
        patterns::cutters(),
    ]
    .concat();
    let further_aggregates: Vec<_> = statistics::aggregates()
        .into_iter()
        .chain(decay::functions())
        .chain(declared::order_statistics())
        .collect();
    let fill = declared::fill();
    let yielding = further
        .iter()
        .map(ScalarUDF::name)
        .chain(further_aggregates.iter().map(AggregateUDF::name));
    let yielding = yielding.chain([fill.name()]).map(str::to_owned).collect();
    scalar.extend(ours.into_iter().flatten().chain(further).map(Arc::new));
    scalar.extend([casts::identity(), only::function(), version()]);
    let scalar = scalar.into_iter().map(prepared::prepared).collect();
    let mut aggregate = datafusion_functions_aggregate::all_default_aggregate_functions();
    aggregate.extend(aggregates::functions().chain([means::function()]).map(Arc::new));
    aggregate.extend(further_aggregates.into_iter().chain(declared::aggregates()).map(Arc::new));
    let mut window = datafusion_functions_window::all_default_window_functions();
    window.push(fill.into());
    let window = window.into_iter().map(ranks::signed).collect();
    let higher_order = datafusion_functions_nested::all_default_higher_order_functions();
    BuiltIn {
        scalar: by_name(scalar, |f| (f.name(), f.aliases())),
        aggregate: by_name(aggregate, |f| (f.name(), f.aliases())),
        window: by_name(window, |f| (f.name(), f.aliases())),
        higher_order: by_name(higher_order, |f| (f.name(), f.aliases())),
        yielding,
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
    let BuiltIn { scalar, aggregate, window, higher_order, .. } = &*BUILT_IN;
    let names =
        scalar.keys().chain(aggregate.keys()).chain(window.keys()).chain(higher_order.keys());
    // Those that only the planner calls have a space in their names.
    names
        .map(String::as_str)
        .filter(|name| !name.contains(' '))
        .chain(synonyms::names().map(|name| name as &str))
}

/// Whether a function's value depends on more than its arguments: on chance, or on the clock.
pub fn is_volatile(function: &ScalarUDF) -> bool {
    function.signature().volatility != Volatility::Immutable
}

pub fn is_built_in(name: &str) -> bool {
    BUILT_IN.has(name)
}

/// Whether plans rely on the built-in function of this name, so that none may take its place.
pub fn is_reserved(name: &str) -> bool {
    BUILT_IN.has(name) && !BUILT_IN.yielding.contains(name)
}

pub fn is_aggregate(name: &str) -> bool {
    BUILT_IN.aggregate.contains_key(name) || synonyms::is_aggregate(name)
}

/// Returns the bare identifier by which the function `name` calls its script.
pub fn script_name(name: &str) -> String {
    let spell = |letter: char| match letter.is_alphanumeric() || letter == '_' {
        true => letter.to_string(),
        false => format!("_u{:x}_", u32::from(letter)),
    };
    format!("rhai_{}", name.chars().map(spell).collect::<String>())
}

/// Returns the macro that a call of `name` stands for. A function of the same name takes the calls
/// with any other number of `arguments`.
pub fn built_in_macro(name: &str, arguments: usize) -> Option<Macro> {
    synonyms::find(name, arguments, !BUILT_IN.has(name))
}
