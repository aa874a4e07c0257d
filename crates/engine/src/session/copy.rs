//! The options of `COPY … TO`.

use sqlparser::ast::Ident;
use thence_error::{Result, query_error};
use thence_files::output::{Compression, OutputFormat, Target, WriteOptions};
use thence_parser::Point;

pub(super) fn copy_options(path: &str, options: &[(Ident, String)]) -> Result<WriteOptions> {
    let mut format = None;
    let mut compression = None;
    for (name, value) in options {
        match (name.value.to_lowercase().as_str(), value.to_lowercase().as_str()) {
            ("format", "csv") => format = format.or(Some(OutputFormat::Csv)),
            ("format", "tsv") | ("delimiter" | "sep", "\t" | "\\t") => {
                format = Some(OutputFormat::Tsv)
            }
            ("format", "parquet") => format = Some(OutputFormat::Parquet),
            ("format", "json" | "jsonl") => format = Some(OutputFormat::Jsonl),
            ("format", "arrow") => format = Some(OutputFormat::Arrow),
            ("compression", "snappy") => compression = Some(Compression::Snappy),
            ("compression", "zstd") => compression = Some(Compression::Zstd),
            ("compression", "none" | "uncompressed") => compression = Some(Compression::None),
            ("header", "true") | ("delimiter" | "sep", ",") => {}
            _ => {
                let help = "COPY takes FORMAT csv|tsv|parquet|jsonl|arrow and COMPRESSION snappy|zstd|none";
                return Err(query_error(format!("cannot write with {name} {value}"))
                    .help(help)
                    .point(name.span));
            }
        }
    }
    let target = if path == "-" { Target::Stdout } else { Target::File(path.into()) };
    let options = WriteOptions::new(target, format, compression)?;
    if compression.is_some_and(|given| given != options.compression.unwrap_or(Compression::None)) {
        return Err(
            query_error("text is compressed as its name says").help("end the name in .gz or .zst")
        );
    }
    Ok(options)
}
