//! Encodes a result in the format that the `Accept` header asks for.

use arrow::datatypes::{DataType, Schema};
use arrow::ipc::writer::StreamWriter;
use serde_json::{Value, json};
use thence_error::{Message, Result};
use thence_exec::Outcome;
use thence_files::input::plain_type;
use thence_files::output;
use thence_files::output::{
    Block, Columns, Encoder, OutputColumn, OutputFormat, Target, WriteOptions,
};
use thence_functions::types;

use super::replies::JSON;
use crate::codes::{PROTOCOL, refuse};
use crate::running::ResultPart;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResultFormat {
    Json,
    Lines,
    Csv,
    Arrow,
}

impl ResultFormat {
    /// Returns the supported format that an `Accept` header prefers most.
    pub fn of(accept: &str) -> Result<Self> {
        let offer = |text: &str| {
            let (media, rest) = text.split_once(';').unwrap_or((text, ""));
            let weight = rest
                .split(';')
                .find_map(|parameter| parameter.trim().strip_prefix("q=")?.parse().ok())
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
        accept.split(',').filter_map(offer).min_by_key(|offer| (offer.0, offer.1)).map(|offer| offer.2).ok_or_else(|| {
            refuse(PROTOCOL.with_status(406), "the server has no format that Accept names")
                .help("ask for application/json, application/x-ndjson, text/csv or application/vnd.apache.arrow.stream")
        })
    }

    pub fn media(self) -> &'static str {
        [
            JSON,
            "application/x-ndjson",
            "text/csv; charset=utf-8",
            "application/vnd.apache.arrow.stream",
        ][self as usize]
    }
}

/// Encodes a result into a response body, part by part.
pub struct BodyWriter {
    format: ResultFormat,
    /// Whether each value in JSON is a string, spelled as in CSV.
    as_text: bool,
    text: Option<Encoder>,
    arrow: Option<StreamWriter<Vec<u8>>>,
    has_rows: bool,
    /// The bytes that have been encoded, and not yet sent.
    pub bytes: Vec<u8>,
}

impl BodyWriter {
    pub fn new(format: ResultFormat, as_text: bool) -> Self {
        let as_text = as_text && [ResultFormat::Json, ResultFormat::Lines].contains(&format);
        Self { format, as_text, text: None, arrow: None, has_rows: false, bytes: Vec::new() }
    }

    pub fn add(&mut self, piece: ResultPart) -> Result<()> {
        match (piece, &self.text, &mut self.arrow) {
            (ResultPart::Columns(schema), ..) if self.format == ResultFormat::Arrow => {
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
                let format = if self.format == ResultFormat::Csv {
                    OutputFormat::Csv
                } else {
                    OutputFormat::Jsonl
                };
                let (header, encoder) =
                    output::text(&WriteOptions::plain(Target::Stdout, format), &columns)?;
                self.bytes = if columns.is_empty() { Vec::new() } else { header };
                self.text = Some(encoder);
                if self.format == ResultFormat::Json {
                    let columns: Value = schema
                        .fields()
                        .iter()
                        .map(
                            |field| json!({"name": field.name(), "type": types::name(field.data_type())}),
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
                if self.format == ResultFormat::Json {
                    text.pop();
                    text.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b',');
                    self.bytes.extend(std::mem::replace(&mut self.has_rows, true).then_some(b','));
                }
                self.bytes.append(&mut text);
            }
            (ResultPart::Rows(batch), _, writer) => {
                writer.iter_mut().try_for_each(|writer| writer.write(&batch))?
            }
        }
        self.arrow.iter_mut().for_each(|writer| self.bytes.append(writer.get_mut()));
        Ok(())
    }

    pub fn finish(&mut self, outcome: &Outcome) -> Result<Vec<u8>> {
        if self.text.is_none() && self.arrow.is_none() {
            self.add(ResultPart::Columns(Schema::empty().into()))?;
        }
        if let Some(writer) = self.arrow.take() {
            self.bytes.extend(writer.into_inner()?);
        } else if self.format == ResultFormat::Json {
            self.bytes.extend(
                format!(
                    "],\"row_count\":{},\"notices\":{}}}\n",
                    json!(outcome.rows),
                    json!(Vec::from_iter(outcome.notices.iter().map(Message::as_str)))
                )
                .bytes(),
            );
        }
        Ok(std::mem::take(&mut self.bytes))
    }
}
