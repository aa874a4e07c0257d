//! A result as the body that `Accept` asks for.

use arrow::datatypes::{DataType, Schema};
use arrow::ipc::writer::StreamWriter;
use serde_json::{Value, json};
use thence_files::Result;
use thence_files::input::plain_type;
use thence_files::output::{
    self, Block, Columns, Encoder, OutputColumn, OutputFormat, Target, WriteOptions,
};
use thence_sql::{Outcome, types};

use crate::codes::{Code, PROTOCOL, refuse};
use crate::running::ResultPart;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Lines,
    Csv,
    Arrow,
}

impl Format {
    /// The one that is most preferred.
    pub fn of(accept: &str) -> Result<Self> {
        let offer = |text: &str| {
            let (media, rest) = text.split_once(';').unwrap_or((text, ""));
            let weight = rest
                .split(';')
                .find_map(|own| own.trim().strip_prefix("q=")?.parse().ok())
                .unwrap_or(1.0f32);
            let (format, is_vague) = match &*media.trim().to_ascii_lowercase() {
                "" | "*/*" | "application/*" => (Self::Json, true),
                "application/json" => (Self::Json, false),
                "application/x-ndjson" | "application/jsonl" => (Self::Lines, false),
                "text/csv" | "text/*" => (Self::Csv, false),
                "application/vnd.apache.arrow.stream" => (Self::Arrow, false),
                _ => return None,
            };
            (weight > 0.0).then_some(((-1_000.0 * weight) as i32, is_vague, format))
        };
        accept.split(',').filter_map(offer).min_by_key(|own| (own.0, own.1)).map(|own| own.2).ok_or_else(|| {
            refuse(Code(PROTOCOL.0, 406), "the server has no format that Accept names")
                .help("ask for application/json, application/x-ndjson, text/csv or application/vnd.apache.arrow.stream")
        })
    }

    pub fn media(self) -> &'static str {
        [
            super::JSON,
            "application/x-ndjson",
            "text/csv; charset=utf-8",
            "application/vnd.apache.arrow.stream",
        ][self as usize]
    }
}

pub struct Writer {
    format: Format,
    /// Whether each value in JSON is a string, spelled as in CSV.
    as_text: bool,
    text: Option<Encoder>,
    arrow: Option<StreamWriter<Vec<u8>>>,
    has_rows: bool,
    /// What has been made, and not yet sent.
    pub bytes: Vec<u8>,
}

impl Writer {
    pub fn new(format: Format, as_text: bool) -> Self {
        let as_text = as_text && [Format::Json, Format::Lines].contains(&format);
        Self { format, as_text, text: None, arrow: None, has_rows: false, bytes: Vec::new() }
    }

    pub fn add(&mut self, piece: ResultPart) -> Result<()> {
        match (piece, &self.text, &mut self.arrow) {
            (ResultPart::Columns(schema), ..) if self.format == Format::Arrow => {
                self.arrow = Some(StreamWriter::try_new(Vec::new(), &schema)?)
            }
            (ResultPart::Columns(schema), ..) => {
                let columns: Vec<_> =
                    schema
                        .fields()
                        .iter()
                        .map(|field| field.as_ref().clone())
                        .map(|field| {
                            if self.as_text { field.with_data_type(DataType::Utf8) } else { field }
                        })
                        .map(OutputColumn::new)
                        .collect();
                let format = if self.format == Format::Csv {
                    OutputFormat::Csv
                } else {
                    OutputFormat::Jsonl
                };
                let (header, encoder) = output::text(
                    &WriteOptions { target: Target::Stdout, format, compression: None },
                    &columns,
                )?;
                self.bytes = if columns.is_empty() { Vec::new() } else { header };
                self.text = Some(encoder);
                if self.format == Format::Json {
                    let columns: Value = schema
                        .fields()
                        .iter()
                        .map(
                            |own| json!({"name": own.name(), "type": types::name(own.data_type())}),
                        )
                        .collect();
                    self.bytes.extend(format!("{{\"columns\":{columns},\"rows\":[").bytes());
                }
            }
            (ResultPart::Rows(batch), Some(encoder), _) => {
                let arrays = batch.columns().iter().map(|values| {
                    let plain = arrow::compute::cast(values, &plain_type(values.data_type()))?;
                    if self.as_text { output::to_text(&plain) } else { Ok(plain) }
                });
                let mut text = encoder
                    .encode(Block {
                        rows: batch.num_rows(),
                        groups: vec![Columns::Arrays(arrays.collect::<Result<_>>()?)],
                    })?
                    .into_text();
                if self.format == Format::Json {
                    text.pop();
                    text.iter_mut().filter(|own| **own == b'\n').for_each(|own| *own = b',');
                    self.bytes.extend(std::mem::replace(&mut self.has_rows, true).then_some(b','));
                }
                self.bytes.append(&mut text);
            }
            (ResultPart::Rows(batch), _, writer) => {
                writer.iter_mut().try_for_each(|own| own.write(&batch))?
            }
        }
        self.arrow.iter_mut().for_each(|own| self.bytes.append(own.get_mut()));
        Ok(())
    }

    pub fn finish(&mut self, outcome: &Outcome) -> Result<Vec<u8>> {
        if self.text.is_none() && self.arrow.is_none() {
            self.add(ResultPart::Columns(Schema::empty().into()))?;
        }
        if let Some(writer) = self.arrow.take() {
            self.bytes.extend(writer.into_inner()?);
        } else if self.format == Format::Json {
            self.bytes.extend(
                format!(
                    "],\"row_count\":{},\"notices\":{}}}\n",
                    json!(outcome.rows),
                    json!(outcome.notices)
                )
                .bytes(),
            );
        }
        Ok(std::mem::take(&mut self.bytes))
    }
}
