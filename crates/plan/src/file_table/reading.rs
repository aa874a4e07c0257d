//! The type in which each column of a file is read: a guess, or what the user or a table states.

use arrow::datatypes::{DataType, TimeUnit};
use thence_error::Message;
use thence_files::input::{Extent, Survey, Typing};
use thence_files::text::{Kind, Spelling};
use thence_functions::types::{is_text, timestamptz};
use thence_kernels::Zone;

use crate::placement::Placement;

/// How one column is read.
#[derive(Clone, PartialEq)]
pub struct ColumnReading {
    /// The column's index in the file.
    pub column: usize,
    pub data_type: DataType,
    /// How the cells are spelled, for text that is given another type. If the type stays text, the
    /// cells are numbers on their way to a cast.
    pub spelling: Option<Spelling>,
    /// How its cells are spelled, if they are text whose type nobody has stated.
    pub(super) unstated: Option<Spelling>,
    /// The type in which the file gives its cells.
    pub(super) stored_type: DataType,
    /// Whether more rows might give the column another type.
    pub is_guess: bool,
    /// Whether the guess is too weak to begin on.
    pub(super) needs_more: bool,
    /// Whether a time with a zone may stand for one with none, and the other way round.
    pub is_lenient: bool,
    /// When `is_lenient`, the zone of the times that have none. The default is UTC.
    pub zone: Option<Zone>,
    /// See [`Placement::ends_days`].
    pub ends_days: bool,
    /// Whether the column holds timestamps of which some were dates.
    pub has_bare_dates: bool,
    /// Whether more rows might show that the column has bare dates.
    pub may_gain_dates: bool,
    /// Whether the next-day rule relies on `has_bare_dates`, so that each cell must bear it out.
    pub is_waited_for: bool,
    pub notice: Option<Message>,
}

impl ColumnReading {
    /// Returns the reading as it would be if the whole file bore it out.
    pub(crate) fn without_doubts(self) -> Self {
        Self { is_guess: false, may_gain_dates: false, ..self }
    }

    fn new(survey: &Survey<'_>, column: usize, data_type: DataType) -> Self {
        let stored_type = survey.table().columns()[column].data_type.clone();
        let is_converted = data_type != stored_type;
        Self {
            column,
            data_type,
            spelling: is_converted.then(|| survey.spelling(column)),
            unstated: None,
            stored_type,
            is_guess: false,
            needs_more: false,
            is_lenient: false,
            zone: None,
            ends_days: false,
            has_bare_dates: false,
            may_gain_dates: false,
            is_waited_for: false,
            notice: None,
        }
    }

    /// Whether a cell that fails may show only that the sample was too small.
    pub fn rests_on_sample(&self) -> bool {
        self.is_guess || (self.may_gain_dates && self.is_waited_for)
    }

    pub(super) fn guess(survey: &Survey<'_>, column: usize, extent: Extent) -> Self {
        let source = &survey.table().columns()[column];
        let profile = survey.profile(column);
        let is_open = source.typing != Typing::Declared;
        let (data_type, notice) = match survey.kind(column) {
            // A column with nothing in it goes with any type.
            _ if is_open && profile.values + profile.missing_words == 0 => (DataType::Null, None),
            // As text such dates would compare wrongly, so reading one is an error that asks.
            Kind::Time if survey.is_ambiguous(column) => (profile.times.data_type(), None),
            _ => (survey.data_type(column), survey.notice(column)),
        };
        let is_guess = is_open && extent == Extent::Sample;
        Self {
            unstated: (is_open && source.is_text()).then(|| survey.spelling(column)),
            needs_more: is_guess && survey.needs_more(column),
            is_guess,
            notice,
            ..Self::new(survey, column, data_type)
        }
    }

    /// Chooses the reading of a column that is declared to hold times. If most of a column of text
    /// is times, or numbers, each other cell is an error at its own line. With a `zone`, times that
    /// have none can stand among those that have one.
    pub(super) fn times(
        survey: &Survey<'_>,
        column: usize,
        extent: Extent,
        zone: Option<Zone>,
    ) -> Self {
        let reading = Self::guess(survey, column, extent);
        let times = &survey.profile(column).times;
        let numbers = survey.numbers(column);
        let is_lenient = zone.is_some() && times.instants > 0 && times.dates + times.locals > 0;
        let data_type = match (times.count() - times.periods, numbers.count) {
            _ if !is_text(&reading.data_type) => return reading,
            (0, 0) => return reading,
            _ if is_lenient => timestamptz(),
            (count, other) if count >= other => times.data_type(),
            _ => numbers.data_type(),
        };
        Self {
            spelling: (!is_text(&data_type)).then(|| survey.spelling(column)),
            data_type,
            is_guess: extent == Extent::Sample,
            is_lenient,
            zone,
            notice: None,
            ..reading
        }
    }

    /// Reads a column in the reader's own type that is nearest to `wanted`. A cast does the rest.
    pub(super) fn stated(survey: &Survey<'_>, column: usize, wanted: &DataType) -> Self {
        use DataType::{Boolean, Date32, Float64, Int64, Timestamp, UInt64, Utf8};
        let source = &survey.table().columns()[column];
        let data_type = match wanted {
            _ if !source.is_text() => source.data_type.clone(),
            Boolean | UInt64 | Date32 | Timestamp(..) => wanted.clone(),
            integer if integer.is_integer() => Int64,
            float if float.is_floating() => Float64,
            decimal if decimal.is_decimal() => {
                let spelling = Some(survey.spelling(column));
                return Self { spelling, ..Self::new(survey, column, Utf8) };
            }
            _ => source.data_type.clone(),
        };
        Self::new(survey, column, data_type)
    }

    /// Returns another reading of the same cells for a table's column of type `to`, if this one
    /// could lose what they say. The guess for an input that `is_live` comes from its first rows,
    /// and cannot be made again.
    pub fn for_target(&self, to: &DataType, placement: Placement, is_live: bool) -> Option<Self> {
        use DataType::{Date32, Null, Timestamp, Utf8};
        let from = &self.data_type;
        if let (Timestamp(unit, zone), Timestamp(wanted, _), Some(_)) = (from, to, self.spelling) {
            let data_type = Timestamp(*unit.max(wanted), zone.clone());
            let data_type = match wanted {
                // The cast could not tell that a date stands in a column too coarse to mark it.
                TimeUnit::Second | TimeUnit::Millisecond if self.has_bare_dates => to.clone(),
                _ => data_type,
            };
            return placement.ends_days.then(|| Self {
                data_type,
                ends_days: true,
                ..self.clone()
            });
        }
        let spelling = self.unstated?;
        let read_as = |data_type, spelling| Self {
            data_type,
            spelling,
            is_guess: false,
            needs_more: false,
            notice: None,
            is_waited_for: false,
            ..self.clone()
        };
        let is_unread = is_text(from) && spelling.date_order.is_some();
        Some(match to {
            _ if is_text(to) || *to == DataType::Binary => {
                // Saying that a column stays text is no news when the table wants text.
                (!is_text(from) || self.notice.is_some())
                    .then(|| read_as(self.stored_type.clone(), None))?
            }
            _ if to.is_decimal() => read_as(Utf8, Some(spelling)),
            _ if to.is_floating() && (is_text(from) || (is_live && from.is_integer())) => {
                read_as(Utf8, Some(spelling))
            }
            _ if to.is_integer() && is_text(from) => read_as(Utf8, Some(spelling)),
            Date32 if from.is_numeric() || is_unread => {
                // Which of the day and the month comes first may show only in later rows.
                Self { is_guess: self.is_guess, ..read_as(Date32, Some(spelling)) }
            }
            Timestamp(..) if is_unread || (is_live && matches!(from, Date32 | Null)) => Self {
                is_guess: self.is_guess,
                is_lenient: true,
                zone: placement.zone,
                ends_days: placement.ends_days,
                ..read_as(to.clone(), Some(spelling))
            },
            _ => return None,
        })
    }
}
