//! The settings that a message can name, and how it names them.

use std::fmt;

/// An option that a user can give through more than one front end. A flag that exists only on the
/// command line, such as those of `thence serve`, is plain text in a message.
///
/// Its `Display` is its name in snake case, as in `date_order`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
)]
#[strum(serialize_all = "snake_case")]
pub enum Setting {
    // Reading files.
    DateOrder,
    Decimal,
    Encoding,
    Epoch,
    InputFormat,
    PadRows,
    Separator,
    Sheet,
    SkipRows,
    Text,
    // Joining.
    Aggregate,
    AppendOnly,
    By,
    Delay,
    Direction,
    Event,
    Id,
    MaxAge,
    Select,
    Timezone,
    Window,
    Within,
    // Writing.
    Compression,
    Format,
    Output,
    Rejects,
    // Streams.
    Checkpoint,
    CheckpointEvery,
    Follow,
    IdleTimeout,
    Late,
    LateFile,
    Replaced,
    // Look-ahead.
    Allow,
    Time,
    // Resources.
    Memory,
    TempDir,
    Threads,
}

/// A setting as one message names it. Its `Display` is the command line's spelling.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Mention {
    pub setting: Setting,
    pub value: SettingValue,
}

/// What a message says about a setting's value.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub enum SettingValue {
    Unspecified,
    /// A word that stands for the user's own value, such as `FILE`.
    Placeholder(String),
    Exactly(String),
    /// A value for the right side of a join alone.
    OnRight(String),
    /// Values to choose from, with `|` between them.
    OneOf(String),
    /// More than it is now. This is spelled as a whole clause, since a server's client cannot do it.
    Raised,
}

impl Setting {
    /// Whether the setting is only on or off.
    pub fn is_switch(self) -> bool {
        matches!(self, Self::AppendOnly | Self::Follow | Self::PadRows)
    }

    pub fn to(self, value: impl Into<String>) -> Mention {
        Mention { setting: self, value: SettingValue::Exactly(value.into()) }
    }

    pub fn taking(self, placeholder: &str) -> Mention {
        Mention { setting: self, value: SettingValue::Placeholder(placeholder.to_owned()) }
    }

    pub fn on_right(self, value: &str) -> Mention {
        Mention { setting: self, value: SettingValue::OnRight(value.to_owned()) }
    }

    pub fn one_of(self, values: &str) -> Mention {
        Mention { setting: self, value: SettingValue::OneOf(values.to_owned()) }
    }

    pub fn raised(self) -> Mention {
        Mention { setting: self, value: SettingValue::Raised }
    }
}

impl From<Setting> for Mention {
    fn from(setting: Setting) -> Self {
        Self { setting, value: SettingValue::Unspecified }
    }
}

impl fmt::Display for Mention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flag = match self.setting {
            Setting::Output => "-o".to_owned(),
            setting => format!("--{setting}").replace('_', "-"),
        };
        match &self.value {
            SettingValue::Unspecified => f.write_str(&flag),
            SettingValue::Placeholder(value)
            | SettingValue::Exactly(value)
            | SettingValue::OneOf(value) => write!(f, "{flag} {value}"),
            SettingValue::OnRight(value) => write!(f, "{flag} right={value}"),
            SettingValue::Raised => write!(f, "pass a larger {flag}"),
        }
    }
}
