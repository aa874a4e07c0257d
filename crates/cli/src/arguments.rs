//! The command line's definition, and parsers for its values, such as sizes and key pairs.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};
use thence_error::{Error, ErrorKind};
use thence_files::output::{Compression, OutputFormat, Target, WriteOptions};
use thence_join::KeyPair;
use thence_kernels::{Direction, Span, Zone};
use thence_runtime::Resources;

use crate::reading::InputFlags;
use crate::script::Statements;
use crate::{audit, check, cluster, serve, stream};

const JOIN_EXAMPLES: &str = "\
Examples:
  Each price with the latest filing that was known by then:
    thence join prices.csv filings.csv --by tic --at date --known filed --event period

  Each trade with the last quote before it, if that is at most 5 seconds old:
    thence join trades.parquet 'quotes/*.parquet' --by sym --at ts --known ts \\
        --strict --within 5s -o out.parquet

  A key with another name on the right, and a publication lag:
    thence join labels.csv features.jsonl --by user=user_id --at ts --known created --delay 2h

D is 500ms, 30m, 2h, 1d, 3mo, 1y, or a bare number when times are numbers.";

const SQL_EXAMPLES: &str = "\
Examples:
  Each price with the latest filing that was known by then:
    thence sql \"SELECT p.*, f.eps FROM 'prices.csv' p ASOF LEFT JOIN 'filings.csv' f
                ON p.tic = f.tic AND p.date >= f.filed LATEST BY f.period\"

  A summary of more than fits in memory:
    thence sql \"SELECT sym, median(price) FROM 'trades/*.parquet' GROUP BY ALL\" --memory 1GB

  A script, with its last result in a file:
    thence sql -f signal.sql -o signal.parquet";

/// A point-in-time data engine: joins that use only what was known at the time.
#[derive(Parser)]
#[command(name = "thence", version, max_term_width = 100)]
#[command(
    after_help = "Example:\n  thence join prices.csv filings.csv --by tic --at date --known filed --event period"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Log each step to standard error; twice for more [default: THENCE_LOG]
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 900)]
    pub verbose: u8,
}

#[derive(Subcommand)]
pub enum Command {
    /// Give each left row the right row that was current at its time
    ///
    /// Of the right rows with equal keys and known <= at, a left row gets the one with the latest
    /// event. Ties go to the later known time, then to the later row. Every left row comes out
    /// once, in left order, and neither input need be sorted.
    #[command(after_help = JOIN_EXAMPLES)]
    Join(Box<Join>),
    /// Run SQL on files, in input order and in bounded memory
    ///
    /// The dialect follows DuckDB's. Each query prints its result, and -o takes the last one. With
    /// no statements, a terminal gets a prompt.
    #[command(after_help = SQL_EXAMPLES)]
    Sql(Box<Sql>),
    /// Run a query live, on files as they grow, on a pipe or on Kafka
    ///
    /// It gives the rows that `thence sql` gives on the same data, in time order and as soon as
    /// they are sure, or says which rows came too late. -o also takes kafka://host:9092/topic.
    #[command(after_help = stream::EXAMPLES)]
    Stream(Box<stream::Stream>),
    /// Prove from its plan that a query has no look-ahead
    ///
    /// A query is point in time if cutting every source off at any time changes no row that was
    /// known by then. Exits 0 with the proof, 1 if there is none, and 2 on any other error.
    #[command(after_help = check::EXAMPLES)]
    Check(Box<check::Check>),
    /// Test a query or any program for look-ahead, by running it on cut data
    ///
    /// It runs the job twice on the whole data, then with the sources cut off at real known times,
    /// and compares the rows up to each cut. Exits 0 if none changed, 1 if any did, and 2 on an error.
    #[command(after_help = audit::EXAMPLES)]
    Audit(Box<audit::Audit>),
    /// Share a database with Postgres clients, over HTTP and in a console
    ///
    /// It also runs the database's pipelines, and keeps its tables sealed, moved and indexed.
    #[command(after_help = serve::EXAMPLES)]
    Serve(Box<serve::Serve>),
    /// Start a scheduler or an executor, for jobs that pass --cluster
    #[command(subcommand, after_help = cluster::EXAMPLES)]
    Cluster(cluster::Role),
    /// Print a script of shell completions
    #[command(after_help = "Example:\n  source <(thence completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Join {
    /// The rows to keep: a file, a folder, a glob, or - for standard input
    #[arg(value_hint = ValueHint::AnyPath)]
    pub left: PathBuf,
    /// The rows to look up
    #[arg(value_hint = ValueHint::AnyPath)]
    pub right: PathBuf,
    /// Key columns that must be equal; LEFT=RIGHT if the names differ
    #[arg(long, value_name = "K[,K…]", value_delimiter = ',', value_parser = key_pair)]
    pub by: Vec<KeyPair>,
    /// The left column with each row's own time
    #[arg(long, value_name = "COL")]
    pub at: String,
    /// The right column with the time when each row became available
    #[arg(long, value_name = "COL")]
    pub known: String,
    /// The right column with the time that each row is about [default: the known column]
    #[arg(long, value_name = "COL")]
    pub event: Option<String>,

    /// Require known < at
    #[arg(long, help_heading = "Matching")]
    pub strict: bool,
    /// A right row is usable only from known + D
    #[arg(long, value_name = "D", allow_hyphen_values = true, help_heading = "Matching")]
    pub delay: Option<Span>,
    /// Keep the match only if known >= at - D
    #[arg(long, value_name = "D", allow_hyphen_values = true, help_heading = "Matching")]
    pub within: Option<Span>,
    /// Keep the match only if event >= at - D
    #[arg(long, value_name = "D", allow_hyphen_values = true, help_heading = "Matching")]
    pub max_age: Option<Span>,
    /// Which way to look; forward and nearest look ahead
    #[arg(long, default_value = "backward", value_parser = choice(DIRECTIONS), help_heading = "Matching")]
    pub direction: Direction,
    /// The zone of times that have none, such as America/New_York
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true, help_heading = "Matching")]
    pub timezone: Option<Zone>,

    #[command(flatten)]
    pub output: Output,

    /// Drop the left rows that have no match
    #[arg(long, help_heading = "Output")]
    pub inner: bool,
    /// The output columns, in order
    #[arg(long, value_name = "COLS", value_delimiter = ',', help_heading = "Output")]
    pub select: Vec<String>,
    #[command(flatten)]
    pub resources: Limits,
    #[command(flatten)]
    pub place: cluster::Where,

    #[command(flatten)]
    pub reading: InputFlags,
}

#[derive(Args)]
pub struct Sql {
    #[command(flatten)]
    pub statements: Statements,

    /// Set rows that cannot be read or computed aside in this file, and go on
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub rejects: Option<PathBuf>,

    /// Refuse to run a query that `thence check` cannot prove
    #[arg(long, help_heading = "Look-ahead")]
    pub check: bool,
    #[command(flatten)]
    pub asked: check::Asked,

    #[command(flatten)]
    pub output: Output,

    #[command(flatten)]
    pub resources: Limits,
    #[command(flatten)]
    pub place: cluster::Where,
}

#[derive(Args, Default)]
pub struct Output {
    /// The file to write [default: a preview on a terminal, CSV to a pipe]
    #[arg(short, long, value_name = "OUT", value_hint = ValueHint::FilePath, help_heading = "Output")]
    pub output: Option<PathBuf>,
    /// The output's format [default: by its extension]
    #[arg(long, value_parser = choice(FORMATS), help_heading = "Output")]
    pub format: Option<OutputFormat>,
    /// For Parquet and Arrow; text is compressed if its name ends in .gz or .zst
    #[arg(long, value_parser = choice(COMPRESSIONS), help_heading = "Output")]
    pub compression: Option<Compression>,
    /// Print nothing but errors
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,
}

impl Output {
    pub fn options(&self) -> thence_error::Result<WriteOptions> {
        let path = self.output.clone().filter(|path| path.as_os_str() != "-");
        let on_terminal = path.is_none() && std::io::stdout().is_terminal();
        let format = match self.format {
            None if on_terminal && self.output.is_none() => Some(OutputFormat::Table),
            Some(OutputFormat::Parquet | OutputFormat::Arrow) if on_terminal => {
                let error = Error::new(
                    ErrorKind::Usage,
                    "this format is not text, and would garble the terminal",
                );
                return Err(error.help("name a file with -o, or send the output to a pipe"));
            }
            format => format,
        };
        WriteOptions::new(path.map_or(Target::Stdout, Target::File), format, self.compression)
    }
}

#[derive(Args, Clone)]
pub struct Limits {
    /// Spill to disk beyond this, such as 256MB or 4GB [default: half the machine's]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Resources")]
    pub memory: Option<usize>,
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Resources")]
    pub threads: Option<u16>,
    /// The folder to spill to [default: the system's temporary folder]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Resources")]
    pub temp_dir: Option<PathBuf>,
}

impl From<Limits> for Resources {
    fn from(Limits { memory, threads, temp_dir }: Limits) -> Self {
        Self::new(memory, threads.map(usize::from), temp_dir)
    }
}

const DIRECTIONS: &[(&str, Direction)] = &[
    ("backward", Direction::Backward),
    ("forward", Direction::Forward),
    ("nearest", Direction::Nearest),
];

pub const FORMATS: &[(&str, OutputFormat)] = &[
    ("csv", OutputFormat::Csv),
    ("tsv", OutputFormat::Tsv),
    ("parquet", OutputFormat::Parquet),
    ("jsonl", OutputFormat::Jsonl),
    ("arrow", OutputFormat::Arrow),
    ("table", OutputFormat::Table),
];

pub const COMPRESSIONS: &[(&str, Compression)] =
    &[("snappy", Compression::Snappy), ("zstd", Compression::Zstd), ("none", Compression::None)];

/// A parser that takes one of the names in `choices`, which help and completions then list.
pub fn choice<T: Copy + Send + Sync>(
    choices: &'static [(&'static str, T)],
) -> impl clap::builder::TypedValueParser<Value = T> {
    use clap::builder::{PossibleValuesParser, TypedValueParser};
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name))
        .try_map(|name| one_of(choices, &name))
}

pub fn one_of<T: Copy>(choices: &[(&str, T)], name: &str) -> Result<T, String> {
    let found = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(name));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(choice, _)| *choice).collect();
        format!("choose from {}", names.join(", "))
    })
}

fn key_pair(text: &str) -> Result<KeyPair, &'static str> {
    let (left, right) = text.split_once('=').unwrap_or((text, text));
    if left.trim().is_empty() || right.trim().is_empty() {
        return Err("name a column, or one for each side as in --by tic=ticker");
    }
    Ok(KeyPair { left: left.to_owned(), right: right.to_owned() })
}

/// Parses a size such as `256MB` into bytes. Units are powers of 1,024.
pub fn size(text: &str) -> Result<usize, &'static str> {
    const HELP: &str = "write a size such as 256MB or 1.5GB";
    let text = text.trim().to_ascii_lowercase();
    let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match unit.trim_end_matches('b').trim_end_matches('i') {
        "" => 0,
        "k" => 1,
        "m" => 2,
        "g" => 3,
        "t" => 4,
        _ => return Err(HELP),
    };
    let bytes = count.trim().parse::<f64>().map_err(|_| HELP)? * 1024f64.powi(power);
    // A small bare number was surely meant in some unit.
    if bytes >= 1024.0 { Ok(bytes as usize) } else { Err(HELP) }
}
