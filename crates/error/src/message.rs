//! Text for a user, which knows where it names a setting.
//!
//! One cure is `--date-order dmy` on the command line, `date_order => 'dmy'` in SQL and
//! `date_order="dmy"` in Python. The code that makes a message names the [`Setting`], and each
//! front end [spells](Message::spelled) it. Nothing searches the text, so a user's value that looks
//! like a flag is never changed.

use std::fmt;
use std::ops::{AddAssign, Deref, Range};

use crate::setting::{Mention, Setting};

/// An error's message or cure, or a notice. It reads as text in which any setting that no front end
/// has spelled is a flag.
///
/// `format!` keeps only that text, so put a message inside another with [`message!`](crate::message).
#[derive(
    Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Message {
    text: String,
    /// Most messages name no setting, and an error should be small.
    mentions: Option<Box<Mentions>>,
}

/// The settings that a message names, in order, each with the byte offset of its flag.
#[derive(
    Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
struct Mentions(Vec<(usize, Mention)>);

/// Builds a [`Message`] as `format!` builds a string. Each `{}` takes a [`MessagePart`].
#[macro_export]
macro_rules! message {
    ($template:literal $(, $part:expr)* $(,)?) => {{
        // The compiler checks that there is one `{}` for each part, and nothing else.
        _ = format_args!(concat!($template) $(, stringify!($part))*);
        $crate::Message::from_template($template, &[$(&$part),*])
    }};
}

/// A part of a message: text, a setting or another message.
pub trait MessagePart {
    fn append_to(&self, message: &mut Message);
}

impl Message {
    /// The body of [`message!`](crate::message).
    #[doc(hidden)]
    pub fn from_template(template: &str, parts: &[&dyn MessagePart]) -> Self {
        let mut message = Self::default();
        let mut parts = parts.iter();
        for text in template.split("{}") {
            message += text;
            if let Some(part) = parts.next() {
                message += *part;
            }
        }
        message
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    fn mentions(&self) -> impl Iterator<Item = (Range<usize>, &Mention)> {
        let mentions = self.mentions.iter().flat_map(|mentions| &mentions.0);
        mentions.map(|(start, mention)| (*start..start + mention.to_string().len(), mention))
    }

    /// Replaces each setting for which `spell` has words. The others are left for a later front
    /// end, as when Python runs SQL.
    pub fn spelled(&self, spell: impl Fn(&Mention) -> Option<String>) -> Self {
        let mut spelled = Self::default();
        let mut end = 0;
        for (range, mention) in self.mentions() {
            spelled += &self.text[end..range.start];
            match spell(mention) {
                Some(words) => spelled += &words,
                None => spelled += mention,
            }
            end = range.end;
        }
        spelled += &self.text[end..];
        spelled
    }

    /// Records that the text which is appended next has `mention` at `offset`.
    fn mark(&mut self, offset: usize, mention: &Mention) {
        self.mentions.get_or_insert_default().0.push((self.text.len() + offset, mention.clone()));
    }
}

impl MessagePart for str {
    fn append_to(&self, message: &mut Message) {
        message.text += self;
    }
}

impl MessagePart for String {
    fn append_to(&self, message: &mut Message) {
        message.text += self;
    }
}

impl MessagePart for Mention {
    fn append_to(&self, message: &mut Message) {
        message.mark(0, self);
        message.text += &self.to_string();
    }
}

impl MessagePart for Setting {
    fn append_to(&self, message: &mut Message) {
        Mention::from(*self).append_to(message);
    }
}

impl MessagePart for Message {
    fn append_to(&self, message: &mut Message) {
        self.mentions().for_each(|(range, mention)| message.mark(range.start, mention));
        message.text += &self.text;
    }
}

impl<T: MessagePart + ?Sized> MessagePart for &T {
    fn append_to(&self, message: &mut Message) {
        T::append_to(self, message);
    }
}

impl<T: MessagePart + ?Sized> AddAssign<&T> for Message {
    fn add_assign(&mut self, part: &T) {
        part.append_to(self);
    }
}

impl<T: Into<String>> From<T> for Message {
    fn from(text: T) -> Self {
        Self { text: text.into(), mentions: None }
    }
}

impl Deref for Message {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl PartialEq<&str> for Message {
    fn eq(&self, text: &&str) -> bool {
        self.text == *text
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.text, f)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bracketed(mention: &Mention) -> Option<String> {
        Some(format!("[{}]", mention.setting))
    }

    #[test]
    fn text_that_looks_like_a_flag_or_a_slot_is_not_spelled() {
        let message = message!("{} is odd; see {}", "é --sheet {}", Setting::Sheet);
        assert_eq!(message, "é --sheet {} is odd; see --sheet");
        assert_eq!(message.spelled(bracketed), "é --sheet {} is odd; see [sheet]");
    }

    #[test]
    fn settings_outlast_nesting_sending_and_another_front_end() {
        let cure = message!("pass {} or {}", Setting::DateOrder.to("dmy"), Setting::Follow);
        let sent = serde_json::to_string(&message!("a.csv: {}.", cure)).unwrap();
        let message: Message = serde_json::from_str(&sent).unwrap();
        assert_eq!(message, "a.csv: pass --date-order dmy or --follow.");
        let message =
            message.spelled(|mention| (mention.setting == Setting::DateOrder).then(|| "x".into()));
        assert_eq!(message, "a.csv: pass x or --follow.");
        assert_eq!(message.spelled(bracketed), "a.csv: pass x or [follow].");
    }
}
