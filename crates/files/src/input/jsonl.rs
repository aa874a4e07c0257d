//! JSON Lines: one object on each line.
//!
//! A key may first appear on any line, so opening the file reads all of it. Scalars come out as
//! text, like cells of CSV, which keeps every digit. Lists and objects become Arrow's nested types.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringBuilder};
use arrow::datatypes::Schema;
use arrow::json::ReaderBuilder;
use arrow::json::reader::infer_json_schema_from_iterator;
use foldhash::HashMap;

use super::chunks::{Chunk, chunks, newline_of, whole_lines};
use super::encoding::Text;
use super::growing::Body;
use super::json_line::{Name, Object, depth, mend_python_floats, not_an_object};
use super::reader::{Pending, Reader, Rows, Scan};
use super::source::{Source, empty_file};
use super::subset::{Keeps, Out, copy_lines};
use super::{Column, PartSize, ReadOptions, Size, Typing, Unreadable, fold_name};
use crate::error::decode;
use crate::limits::{check_columns, check_nesting};
use crate::{Error, Pool, Position, Result};

pub(super) struct JsonlReader {
    text: Text,
    newline: u8,
    sets_aside: bool,
    columns: Vec<Column>,
    positions: HashMap<String, usize>,
    /// The declared columns that no line has yet had, by their folded names.
    unseen: HashMap<String, usize>,
    size: Size,
}

/// The sorts of value that a key has had.
#[derive(Clone, Copy, Default)]
struct Seen {
    string: bool,
    scalar: bool,
    nested: bool,
}

/// Keys in order of first appearance.
#[derive(Default)]
struct Keys {
    positions: HashMap<String, usize>,
    seen: Vec<(String, Seen)>,
}

impl Keys {
    fn note(&mut self, name: &str, new: Seen) -> Result<()> {
        let position = self.positions.get(name).copied().unwrap_or_else(|| {
            self.positions.insert(name.to_owned(), self.seen.len());
            self.seen.push((name.to_owned(), new));
            self.seen.len() - 1
        });
        let seen = &mut self.seen[position].1;
        seen.string |= new.string;
        seen.scalar |= new.scalar;
        seen.nested |= new.nested;
        check_columns(self.seen.len())
    }
}

impl JsonlReader {
    pub fn open(
        source: Source,
        options: &ReadOptions,
        pool: &Pool,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let newline = newline_of(&source.head(64 << 10)?);
        let text = Text::new(source, options, notices)?;
        let (columns, positions, unseen, size) = Default::default();
        let mut reader = Self {
            text,
            newline,
            sets_aside: options.sets_aside,
            columns,
            positions,
            unseen,
            size,
        };
        let target = (pool.resources.part_bytes / 4).clamp(1, 1 << 20);

        let (mut keys, mut size) = (Keys::default(), Size::default());
        pool.for_each(
            reader.chunks(target)?,
            |chunk| reader.keys(chunk),
            |(found, part)| {
                size = Size { rows: size.rows + part.rows, bytes: size.bytes + part.bytes };
                found.seen.iter().try_for_each(|(name, seen)| keys.note(name, *seen))
            },
        )?;
        let seen: foldhash::HashSet<String> =
            keys.positions.keys().map(|name| fold_name(name)).collect();
        for name in options.declared.iter().filter(|name| !seen.contains(&fold_name(name))) {
            keys.note(name, Seen::default())?;
            reader.unseen.insert(fold_name(name), keys.seen.len() - 1);
        }
        if keys.seen.is_empty() {
            return Err(empty_file());
        }
        let column = |(name, seen): &(String, Seen)| match seen {
            Seen { nested: true, .. } => Column::text(name, Typing::Declared),
            Seen { string: true, scalar: false, .. } => Column::text(name, Typing::TextOrTimes),
            _ => Column::text(name, Typing::Inferred),
        };
        reader.columns = keys.seen.iter().map(column).collect();
        (reader.positions, reader.size) = (keys.positions, size);
        let is_nested = |(_, seen): &&(String, Seen)| seen.nested && !seen.string && !seen.scalar;
        let nested: Vec<&str> =
            keys.seen.iter().filter(is_nested).map(|(name, _)| &**name).collect();
        if !nested.is_empty() {
            reader.type_nested(&nested, target)?;
        }
        Ok(reader)
    }

    fn chunks(&self, target: usize) -> Result<impl Iterator<Item = Result<Chunk>> + use<>> {
        Ok(chunks(self.text.stream(0)?, target, (1, self.newline), whole_lines))
    }

    /// Calls `each` with every object of a chunk and its line. Returns the lines set aside.
    fn objects(
        &self,
        chunk: Chunk,
        mut each: impl FnMut(u64, Object) -> Result<()>,
    ) -> Result<Vec<Unreadable>> {
        let (text, _) = self.text.check(chunk.bytes, chunk.first_line)?;
        let mut unreadable = Vec::new();
        for (number, lines) in (chunk.first_line..).zip(text.split(char::from(self.newline))) {
            for line in lines.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()) {
                let mended;
                let object = match serde_json::from_str(line) {
                    Ok(object) => Ok(object),
                    Err(cause) => {
                        mended = mend_python_floats(line);
                        serde_json::from_str(&mended).map_err(|_| not_an_object(line, &cause))
                    }
                };
                let locate = |error: Error| error.at(Position::Line(number));
                match object.map_err(locate) {
                    Err(error) if self.sets_aside => {
                        unreadable.push(Unreadable { error, text: line.to_owned() })
                    }
                    object => each(number, object?).map_err(locate)?,
                }
            }
        }
        Ok(unreadable)
    }

    fn keys(&self, chunk: Chunk) -> Result<(Keys, Size)> {
        let (mut keys, mut size) =
            (Keys::default(), Size { rows: 0, bytes: chunk.bytes.len() as u64 });
        self.objects(chunk, |_, object| {
            size.rows += 1;
            object.0.iter().try_for_each(|(name, value)| {
                let first = value.get().as_bytes()[0];
                let (string, nested) = (first == b'"', matches!(first, b'[' | b'{'));
                if nested {
                    check_nesting(depth(value.get())).map_err(|error| error.in_column(&name.0))?;
                }
                keys.note(
                    &name.0,
                    Seen { string, nested, scalar: !string && !nested && first != b'n' },
                )
            })
        })?;
        Ok((keys, size))
    }

    /// Gives types to columns of lists and objects. If their shapes disagree, they stay JSON text.
    fn type_nested(&mut self, names: &[&str], target: usize) -> Result<()> {
        let mut failure = None;
        let values = self.chunks(target)?.map_while(|chunk| {
            let mut values = Vec::new();
            let read = chunk.and_then(|chunk| {
                self.objects(chunk, |_, object| {
                    let nested = object.0.iter().filter(|(name, _)| names.contains(&&*name.0));
                    let parsed = nested.filter_map(|(name, value)| {
                        Some((name.0.to_string(), serde_json::from_str(value.get()).ok()?))
                    });
                    values.push(Ok(serde_json::Value::Object(parsed.collect())));
                    Ok(())
                })
            });
            failure = read.err();
            failure.is_none().then_some(values)
        });
        let schema = infer_json_schema_from_iterator(values.flatten());
        for field in schema.iter().flat_map(Schema::fields) {
            self.columns[self.positions[field.name()]] = Column::declared(field.clone(), None);
        }
        failure.map_or(Ok(()), Err)
    }

    fn parse(&self, chunk: Chunk, columns: &[usize]) -> Result<JsonlRows<'_>> {
        let mut lines = Vec::new();
        let mut builders: Vec<Option<StringBuilder>> = self.columns.iter().map(|_| None).collect();
        for &column in columns {
            builders[column] = Some(StringBuilder::with_capacity(0, 0));
        }
        let unreadable = self.objects(chunk, |line, object| {
            let mut values = vec![None; builders.len()];
            for (index, (name, value)) in object.0.iter().enumerate() {
                // Most files keep their keys in one order.
                let in_place =
                    self.columns.get(index).is_some_and(|column| column.name() == name.0);
                let position = if in_place { Some(&index) } else { self.positions.get(&*name.0) };
                let unseen =
                    || (!self.unseen.is_empty()).then(|| self.unseen.get(&fold_name(&name.0)))?;
                if let Some(&position) = position.or_else(unseen) {
                    values[position] = Some(value.get()).filter(|&value| value != "null");
                }
            }
            for &column in columns {
                let builder = builders[column].as_mut().expect("made above");
                match values[column] {
                    Some(value) if value.starts_with('"') => {
                        let text: Name =
                            serde_json::from_str(value).map_err(|e| not_an_object("", &e))?;
                        builder.append_value(text.0);
                    }
                    value => builder.append_option(value),
                }
            }
            lines.push(line);
            Ok(())
        })?;
        let cells = builders.into_iter().map(|builder| Some(builder?.finish()));
        Ok(JsonlRows {
            columns: &self.columns,
            cells: cells.collect(),
            lines,
            unreadable,
            source: None,
        })
    }
}

impl Reader for JsonlReader {
    fn columns(&self) -> Vec<Column> {
        self.columns.clone()
    }

    fn copy(&self, keeps: Keeps<'_>, out: Out<'_>) -> Result<()> {
        copy_lines(self, (&self.text, self.newline), keeps, out)
    }

    fn body(&self) -> Option<Body> {
        Some(Body { start: (self.text.bom, 1), newline: self.newline })
    }

    fn piece(&self, chunk: Chunk) -> Result<Box<dyn Rows + '_>> {
        let text = std::str::from_utf8(&chunk.bytes).ok().filter(|_| self.newline == b'\n');
        let source = text.map(|text| (Arc::new(text.to_owned()), chunk.first_line));
        Ok(Box::new(JsonlRows {
            source,
            ..self.parse(chunk, &(0..self.columns.len()).collect::<Vec<_>>())?
        }))
    }

    fn size(&self, columns: &[usize]) -> Size {
        Size {
            bytes: self.size.bytes * columns.len() as u64 / self.columns.len() as u64,
            ..self.size
        }
    }

    fn scan(&self, columns: Vec<usize>, size: PartSize) -> Result<Scan<'_>> {
        let columns: Arc<[usize]> = columns.into();
        Ok(Box::new(self.chunks(self.size.text_in(size))?.map(move |chunk| {
            let (chunk, columns) = (chunk?, columns.clone());
            let load = move || Ok(Box::new(self.parse(chunk, &columns)?) as Box<dyn Rows>);
            Ok(Box::new(load) as Pending)
        })))
    }
}

struct JsonlRows<'a> {
    columns: &'a [Column],
    cells: Vec<Option<arrow::array::StringArray>>,
    lines: Vec<u64>,
    unreadable: Vec<Unreadable>,
    source: Option<(Arc<String>, u64)>,
}

impl Rows for JsonlRows<'_> {
    fn count(&self) -> usize {
        self.lines.len()
    }

    fn arrays(&self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        let array = |&column: &usize| {
            let cells = self.cells[column].as_ref().expect("the scan named it");
            let column = &self.columns[column];
            if column.is_text() {
                return Ok(Arc::new(cells.clone()) as ArrayRef);
            }
            let batch = decode("JSON", || {
                let builder = ReaderBuilder::new_with_field(column.field.clone());
                let builder = builder.with_batch_size(self.count() + 1).with_coerce_primitive(true);
                let mut decoder = builder.build_decoder()?;
                for value in cells {
                    decoder.decode(value.unwrap_or("null").as_bytes())?;
                    decoder.decode(b"\n")?;
                }
                decoder.flush()
            });
            let empty = || arrow::array::new_empty_array(&column.data_type);
            let batch = batch.map_err(|error| error.in_column(column.name()))?;
            Ok(batch.map_or_else(empty, |batch| batch.column(0).clone()))
        };
        columns.iter().map(array).collect()
    }

    fn source(&self) -> Option<(Arc<String>, u64)> {
        self.source.clone()
    }

    fn unreadable(&self) -> &[Unreadable] {
        &self.unreadable
    }

    fn position(&self, row: usize) -> Position {
        Position::Line(self.lines[row])
    }
}
