//! Jobs on Apache Ballista.
