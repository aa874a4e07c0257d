//! The settings that DataFusion plans and evaluates with.

use std::sync::{Arc, LazyLock};

use datafusion_common::config::ConfigOptions;

pub static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(|| {
    let mut options = ConfigOptions::new();
    options.sql_parser.enable_ident_normalization = false;
    options.sql_parser.enable_subquery_sort_elimination = false;
    options.sql_parser.map_string_types_to_utf8view = false;
    options.sql_parser.default_null_ordering = "nulls_last".to_owned();
    Arc::new(options)
});
