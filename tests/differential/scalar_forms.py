"""Every scalar function, operator and cast. `forms.py` explains the notation."""

import base64
import hashlib
import re


def strict(function):
    """A null argument gives a null."""
    return lambda *values: None if None in values else function(*values)


def digest(name):
    return strict(lambda text: hashlib.new(name, text.encode()).digest())


def levels(text, separator, count):
    if not separator or not count:
        return ""
    parts = text.split(separator)
    return separator.join(parts[:count] if count > 0 else parts[count:])


def without(items, unwanted, most, replacement=()):
    kept = []
    for item in items:
        is_unwanted = item == unwanted and most > 0
        most -= is_unwanted
        kept += replacement if is_unwanted else [item]
    return kept


def match_start(text, pattern):
    found = re.search(pattern, text)
    return found.start() + 1 if found else 0


COMPARISONS = ["=", "!=", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"]
PARTS = (
    "<year|quarter|month|week|day|hour|minute|second|millisecond|microsecond|decade|century"
    "|millennium>"
)
MORE_PARTS = "<epoch|dow|isodow|doy|isoyear|dayofweek|dayofyear|years|DAYS>"
TARGETS = (
    "<BOOLEAN|TINYINT|INTEGER|BIGINT|UBIGINT|FLOAT|DOUBLE|DECIMAL(5, 1)|DECIMAL(38, 10)|VARCHAR"
    "|BLOB|DATE|TIME|TIMESTAMP|TIMESTAMP_S|TIMESTAMP_MS|TIMESTAMP_NS|TIMESTAMPTZ|INTERVAL"
    "|BIGINT[]|VARCHAR[]>"
)
FORMATS = (
    "<%Y-%m-%d %H:%M:%S|%y %j %U %W %V %G %u %w|%a %A %b %B %h|%I %p %-d %-m %-H %-I %-M %-S %-j"
    "|%S.%f|%g|%n|%c|%x %X|%z|100%% T>"
)
WIDTHS = "INTERVAL '<15 minutes|1 hour|5 hours|1 day|1 week|10 days|1 month|3 months|1 year>'"

OPERATORS = [
    *[f"{{any}} {sign} {{same}}" for sign in COMPARISONS],
    *[f"{{{kind}}} {sign} {{{kind}}}" for sign in "=<" for kind in ["number", "moment", "length"]],
    "{number} <+|-|*|/|//|%|^> {number}",
    "{whole} & {same}",
    "{whole} | {same}",
    "{bigint} << {small}",
    "{bigint} >> {small}",
    "<-|+>{number}",
    "-{length}",
    "{any} <IS NULL|IS NOT NULL>",
    "{boolean} <AND|OR> {boolean}",
    "NOT {boolean}",
    "{boolean} IS <TRUE|FALSE|NOT TRUE|NOT FALSE|UNKNOWN>",
    "{flat} <BETWEEN|NOT BETWEEN> {same} AND {same}",
    "{flat} <IN|NOT IN> ({same}, {same}, {same}, {same})",
    "CASE {flat} WHEN {same} THEN 1 WHEN {same} THEN 2 END",
    "CASE WHEN {boolean} THEN {number} ELSE {number} END",
    "CASE WHEN {boolean} THEN {moment} ELSE {moment} END",
    "{text} || {flat}",
    "{list} || {same}",
    "{text} <LIKE|NOT LIKE|ILIKE|NOT ILIKE> {like}",
    "{text} LIKE {like} ESCAPE '<\\|a|>'",
    "{text} <SIMILAR TO|NOT SIMILAR TO|~|!~> {regex}",
    "{text} <SIMILAR TO|~|!~> '<.*|a|^a|^abc$|a_|%|^(a)$>'",
    "{list}[{small}]",
    "{list}[{small}:{small}]",
    "{integers} @> {same}",
    "{integers} <@ {same}",
    ("{bigint} = ANY({vector})", "{0} IN ({1}[1], {1}[2])"),
    "{struct}.<a|b>",
    "{map}[{needle}]",
    "{moment} <+|-> {interval}",
    "{interval} + {moment}",
    "{local} <+|-> {elapsed}",
    ("{zoned} <+|-> {elapsed}", "{0} <0> to_microseconds(epoch_us({1}))"),
    "{local} - {local}",
    ("{zoned} - {zoned}", "to_microseconds(epoch_us({0}) - epoch_us({1}))"),
    "{date} <+|-> {integer}",
    "{date} + {time}",
    "{time} <+|-> {interval}",
    "{length} <+|-> {length}",
    "{length} * {small}",
    "{interval} <*|/> <0.5|-2.25|7.0>",
    "{interval} / {count}",
    "{any} <ISNULL|NOTNULL>",
    "{text} ^@ {needle}",
    "{text}[{small}:{small}]",
    "{list}[<:2|2:|-2:>]",
    "{stamp} AT TIME ZONE '<UTC|Asia/Kolkata|America/New_York|America/Vancouver>'",
    "INTERVAL ({small}) <YEAR|MONTH|WEEK|DAY|HOUR|MINUTE|SECOND>",
]

CASTS = [
    f"<CAST|TRY_CAST>({{any}} AS {TARGETS})",
    f"<CAST|TRY_CAST>({{castable}} AS {TARGETS})",
    "cast_to_type({number}, {number})",
    ("try_cast_to_type({castable}, {integer})", "TRY_CAST({0} AS INTEGER)"),
    ("<arrow_cast|arrow_try_cast>({integer}, 'Int64')", "{0}"),
    ("arrow_typeof({integer})", "'Int32'"),
    "typeof({flat})",
]

CONDITIONALS = [
    "<coalesce|ifnull|nullif|greatest|least>({any}, {same})",
    "<coalesce|greatest|least>({number}, {number})",
    "<coalesce|greatest|least>({moment}, {moment})",
    "<coalesce|greatest|least>({length}, {length})",
    "if({boolean}, {text}, {text})",
    "try(10 // {small} + ln({small}) * 0 + 1)",
    "try(coalesce(({text} || '1')::INTEGER, 0))",
    ("nvl({flat}, {same})", "coalesce({0}, {1})"),
    ("nvl2({text}, {bigint}, {bigint})", "if({0} IS NULL, {2}, {1})"),
]

MATHEMATICS = [
    "<abs|ceil|floor|round|trunc|sign|isnan|isinf|isfinite>({number})",
    "<sqrt|cbrt|exp|ln|log|log2|log10|degrees|radians>({number})",
    "<sin|cos|tan|cot|asin|acos|atan|sinh|cosh|tanh|asinh|acosh|atanh>({number})",
    "<round|trunc>({number}, <-2|0|1|12>)",
    "<round|trunc>({double}, {small}::INTEGER)",
    "<pow|power|log|atan2|mod>({number}, {number})",
    "<gcd|lcm>({bigint}, {bigint})",
    "factorial({small}::INTEGER)",
    "pi()",
    "<ceiling|even>({modest}::DOUBLE)",
    "round_even({modest}::DOUBLE, <0|1>)",
    "<fdiv|fmod|divide>({small}, {count})",
    "xor({small}, {small})",
    ("signum({number})", "if(isnan({0}), 'nan'::DOUBLE, sign({0}))"),
    ("iszero({number})", "{0} = 0"),
    ("nanvl({double}, {double})", "if(isnan({0}), {1}, {0})"),
]

TEXT = [
    "<upper|lower|reverse|length|len|char_length|character_length|bit_length|ascii>({text})",
    "<trim|ltrim|rtrim|md5>({text})",
    "<trim|ltrim|rtrim>({text}, {needle})",
    "trim(<BOTH|LEADING|TRAILING> {needle} FROM {text})",
    ("btrim({text}, {needle})", "trim({0}, {1})"),
    "<starts_with|ends_with|contains|strpos|instr>({text}, {needle})",
    "position({needle} IN {text})",
    "<left|right|repeat|substr|substring>({text}, {small})",
    "<substr|substring>({text}, {small}, {small})",
    "substring({text} FROM {small} FOR {small})",
    "<lpad|rpad>({text}, {small}::INTEGER, {needle})",
    ("<lpad|rpad>({text}, {small})", "<0>({0}, {1}::INTEGER, ' ')"),
    "<replace|translate>({text}, {needle}, {needle})",
    "split_part({text}, {needle}, {small})",
    "<string_split|string_to_array>({text}, {needle})",
    ("string_to_list({text}, {needle})", "string_split({0}, {1})"),
    "concat({text}, {flat})",
    "concat_ws({needle}, {text}, {flat})",
    "levenshtein({text}, {text})",
    "<lcase|ucase|strlen|unicode>({text})",
    "<prefix|suffix|split|str_split>({text}, {needle})",
    "regexp_full_match({text}, {regex})",
    "<regexp_extract_all|regexp_split_to_array>({text}, '<b+|[ ,]>')",
    "printf('<%d|%5d|%-5d!|%05d|%+d|%x>', {count})",
    "printf('<%f|%.2f|%8.1f|%e>', {modest}::DOUBLE)",
    "format('<{}|a{}b>', {text})",
    ("hash({text}) = hash({text})", "{0} IS NOT DISTINCT FROM {1}"),
    "chr({integer})",
    "to_hex({whole})",
    "octet_length({blob})",
    ("octet_length({text})", "strlen({0})"),
    "<regexp_matches|regexp_extract>({text}, {regex})",
    "regexp_matches({text}, '<.*|^a|c$>')",
    "regexp_extract({text}, {regex}, <0|1|2>)",
    "regexp_replace({text}, {regex}, '<x|[\\0]|$1|>'<|, 'g'|, 'i'>)",
    "regexp_replace({text}, '(a)(b)', '\\2\\1x')",
    ("regexp_like({text}, {regex})", "regexp_matches({0}, {1})"),
    ("regexp_count({text}, '<a|[a-c]+>')", "len(regexp_extract_all({0}, '<0>'))"),
    ("regexp_instr({text}, 'b+')", strict(lambda text: match_start(text, "b+"))),
    ("regexp_match({text}, 'b+')", "if({0} ~ 'b', [regexp_extract({0}, 'b+')], NULL)"),
    ("initcap({text})", strict(str.title)),
    (
        "find_in_set({needle}, {text})",
        "if({0} || {1} IS NULL, NULL, coalesce(list_position(split({1}, ','), {0}), 0))",
    ),
    ("<substr_index|substring_index>({text}, {needle}, {small})", strict(levels)),
    (
        "overlay({text} PLACING 'xy' FROM {count} FOR 1)",
        strict(lambda text, at: text[: at - 1] + "xy" + text[at:]),
    ),
    "sha256({text})",
    *[(f"{name}({{text}})", digest(name)) for name in ["sha224", "sha384", "sha512"]],
    ("digest({text}, 'sha256')", digest("sha256")),
    ("encode({blob}, 'hex')", strict(bytes.hex)),
    ("encode({blob}, 'base64')", strict(lambda data: base64.b64encode(data).decode().rstrip("="))),
    ("decode(encode({blob}, 'hex'), 'hex')", "{0}"),
]

TIMES = [
    f"<date_part|datepart>('{PARTS}', {{moment}})",
    f"date_part('{MORE_PARTS}', {{moment}})",
    f"date_part('{PARTS}', {{length}})",
    "date_part('<hour|minute|second|millisecond|microsecond|epoch>', {time})",
    "extract(<year|day|hour|second|dow|epoch> FROM {moment})",
    "<year|quarter|month|week|day|hour|minute|second|dayofweek|dayofyear|isodow>({moment})",
    "<year|month|day|hour|minute|second|epoch>({length})",
    "<epoch|epoch_ms|epoch_us|epoch_ns|dayname|monthname|last_day>({moment})",
    "epoch_ms({epoch})",
    "<century|decade|dayofmonth|isoyear|weekday|weekofyear|yearweek|julian>({local})",
    "<millisecond|microsecond>({timestamp})",
    "age({timestamp}, {timestamp})",
    f"date_sub('{PARTS}', {{timestamp}}, {{timestamp}})",
    "date_sub('<day|month>', {date}, {date})",
    "make_timestamp(2024, 2, {count}, 3, {count}, 5.25)",
    "<to_weeks|to_quarters|to_years|to_milliseconds|to_microseconds>({small}::INTEGER)",
    f"<date_trunc|datetrunc>('{PARTS}', {{moment}})",
    f"<date_diff|datediff>('{PARTS}', {{moment}}, {{same}})",
    "date_diff('<day|hour>', {moment}, {moment})",
    "date_add({moment}, {interval})",
    f"time_bucket({WIDTHS}, {{local}})",
    f"time_bucket({WIDTHS}, {{utc}})",
    f"time_bucket({WIDTHS}, {{timestamp}}, TIMESTAMP '2024-02-01 00:00:00')",
    ("time_bucket({count}, {small})", "({0} * floor({1} / {0}))::BIGINT"),
    (
        "date_bin(INTERVAL '<15 minutes|1 day|3 months>', {timestamp})",
        "time_bucket(INTERVAL '<0>', {0}, TIMESTAMP '1970-01-01')",
    ),
    (
        "add_months({local}, {small})",
        "CASE WHEN last_day({0}) = {0}::DATE"
        " THEN last_day({0} + to_months({1}::INTEGER)) + {0}::TIMESTAMP::TIME"
        " ELSE {0} + to_months({1}::INTEGER) END",
    ),
    "<to_days|to_hours|to_minutes|to_months|to_seconds>({small}::INTEGER)",
    "timezone('Europe/Berlin', {stamp})",
    ("to_local_time({stamp})", "{0}::TIMESTAMP"),
    "make_date({year}, {small}, {small})",
    "make_time({small}, {small}, {small})",
    f"strftime({{moment}}, '{FORMATS}')",
    ("<to_char|date_format>({moment}, '%Y-%m-%d %H:%M')", "strftime({0}, '%Y-%m-%d %H:%M')"),
    *[
        f"<strptime|try_strptime>(strftime({{timestamp}}, '{text}'), '{text}')"
        for text in ["%Y-%m-%d %H:%M:%S.%f", "%d/%m/%y", "%b %Y", "%Y%j", "%Y %I:%M %p", "%H:%M"]
    ],
    "<strptime|try_strptime>({castable}, '<%Y-%m-%d|%Y-%m-%d %H:%M:%S%z>')",
    ("period_end(strftime({date}, '%Y-%m'))", "last_day({0})"),
    ("to_date({iso})", "{0}::DATE"),
    ("to_time(strftime({timestamp}, '%H:%M:%S'))", "date_trunc('second', {0})::TIME"),
    "to_timestamp({epoch})",
    ("to_timestamp<|_seconds|_millis|_micros|_nanos>({iso})", "{0}::TIMESTAMP"),
    ("<from_unixtime|to_timestamp_seconds|from_epoch_seconds>({epoch})", "to_timestamp({0})"),
    ("<to_timestamp_millis|from_epoch_millis>({epoch})", "epoch_ms({0})"),
    ("<to_timestamp_micros|from_epoch_micros>({epoch})", "make_timestamp({0})"),
    ("<to_timestamp_nanos|from_epoch_nanos>({epoch})", "make_timestamp_ns({0})"),
    ("from_epoch_<minutes|hours|days>({small})", "TIMESTAMP '1970-01-01' + to_<0>({0}::INTEGER)"),
    (
        "<to_unixtime|to_epoch_seconds>({moment})",
        "floor(epoch_us({0}::TIMESTAMPTZ)::DECIMAL(38) * 0.000001)",
    ),
    ("to_epoch_millis({timestamp})", "floor(epoch_us({0})::DECIMAL(38) * 0.001)"),
    ("to_epoch_micros({moment})", "epoch_us({0})"),
    ("to_epoch_nanos({nanos})", "epoch_ns({0})"),
    (
        "to_epoch_<minutes|hours|days>({timestamp})",
        "date_diff('<0>', TIMESTAMP '1970-01-01', date_trunc('<0>', {0}))",
    ),
]

EITHER = "<list|array>"
NESTED = [
    ("<make_array|make_list>({flat}, {same})", "[{0}, {1}]"),
    ("<len|length|list_length|array_length>({list})", "len({0})"),
    (f"{EITHER}_empty({{list}})", "len({0}) = 0"),
    ("empty({list})", "len({0}) = 0"),
    ("cardinality({list})", "len({0})"),
    "cardinality({map})",
    (f"{EITHER}_<sort|reverse|pop_front|pop_back>({{list}})", "array_<1>({0})"),
    f"{EITHER}_sort({{list}}, '<ASC|DESC>'<|, 'NULLS FIRST'|, 'NULLS LAST'>)",
    (f"{EITHER}_<min|max|any_value>({{list}})", "list_<1>({0})"),
    (f"{EITHER}_<sum|avg|product>({{doubles}})", "list_<1>({0})"),
    (f"{EITHER}_<sum|avg>({{integers}})", "list_<1>({0})"),
    (f"list_sort({EITHER}_distinct({{list}}))", "list_sort(list_distinct({0}))"),
    (f"{EITHER}_compact({{list}})", "list_filter({0}, lambda x: x IS NOT NULL)"),
    ("<list_element|list_extract|array_extract|array_element>({list}, {small})", "{0}[{1}]"),
    f"{EITHER}_slice({{list}}, {{small}}, {{small}})",
    f"{EITHER}_slice({{list}}, {{small}}, {{small}}, <2|-1>)",
    f"{EITHER}_<concat|cat|has_all|has_any>({{list}}, {{same}})",
    ("arrays_overlap({list}, {same})", "list_has_any({0}, {1})"),
    f"{EITHER}_<append|has|contains|position|indexof>({{integers}}, {{small}})",
    f"{EITHER}_<contains|position>({{doubles}}, {{double}})",
    (f"{EITHER}_push_back({{integers}}, {{small}})", "list_append({0}, {1})"),
    (f"{EITHER}_push_front({{small}}, {{integers}})", "list_prepend({0}, {1})"),
    f"{EITHER}_prepend({{small}}, {{integers}})",
    (f"list_sort({EITHER}_intersect({{list}}, {{same}}))", "list_sort(list_intersect({0}, {1}))"),
    (f"{EITHER}_union({{integers}}, {{same}})", strict(lambda a, b: list(dict.fromkeys(a + b)))),
    (
        f"{EITHER}_except({{integers}}, {{same}})",
        strict(lambda a, b: [x for x in dict.fromkeys(a) if x not in b]),
    ),
    (
        f"{EITHER}_positions({{integers}}, 1)",
        strict(lambda a: [n for n, x in enumerate(a, 1) if x == 1]),
    ),
    (f"{EITHER}_remove({{integers}}, 1)", strict(lambda a: without(a, 1, 1))),
    (f"{EITHER}_remove_n({{integers}}, 1, {{count}})", strict(lambda a, n: without(a, 1, n))),
    (f"{EITHER}_remove_all({{integers}}, 1)", strict(lambda a: without(a, 1, 9))),
    (f"{EITHER}_replace({{integers}}, 1, 5)", strict(lambda a: without(a, 1, 1, [5]))),
    (f"{EITHER}_replace_n({{integers}}, 1, 5, 2)", strict(lambda a: without(a, 1, 2, [5]))),
    (f"{EITHER}_replace_all({{integers}}, 1, 5)", strict(lambda a: without(a, 1, 9, [5]))),
    (f"{EITHER}_repeat({{small}}, 2)", "[{0}, {0}]"),
    f"{EITHER}_resize({{integers}}, {{count}}<|, 0>)",
    (f"{EITHER}_<to_string|join>({{list}}, ', ')", "array_to_string({0}, ', ')"),
    (f"{EITHER}_dims({{vector}})", strict(lambda a: [len(a)])),
    (f"{EITHER}_ndims({{vector}})", strict(lambda _: 1)),
    (f"{EITHER}_distance({{vector}}, {{vector}})", "list_distance({0}, {1})"),
    ("<inner_product|dot_product>({vector}, {vector})", "list_dot_product({0}, {1})"),
    ("cosine_distance({vector}, {vector})", "list_cosine_distance({0}, {1})"),
    (f"{EITHER}_add({{vector}}, {{vector}})", strict(lambda a, b: [a[0] + b[0], a[1] + b[1]])),
    (f"{EITHER}_subtract({{vector}}, {{vector}})", strict(lambda a, b: [a[0] - b[0], a[1] - b[1]])),
    (f"{EITHER}_scale({{vector}}, {{modest}})", strict(lambda a, by: [x * by for x in a])),
    (f"{EITHER}_normalize({{vector}})", strict(lambda a: [x / abs(complex(*a)) for x in a])),
    ("<list_zip|arrays_zip>({integers}, {texts})", "list_zip({0}, {1})"),
    "flatten({lists})",
    "<list_last|list_unique>({list})",
    "list_reverse_sort({integers})",
    "<list_dot_product|list_cosine_similarity>({vector}, {vector})",
    "struct_extract({struct}, 'a')",
    "<range|generate_series>({small}<|, 3|, -4, -2>)",
    "<range|generate_series>({timestamp}, TIMESTAMP '1970-03-31', INTERVAL '-600 months')",
    (
        f"{EITHER}_transform({{integers}}, x -> x * 2 // 3)",
        "list_transform({0}, lambda x: x * 2 // 3)",
    ),
    (f"{EITHER}_filter({{doubles}}, x -> x > 0.5)", "list_filter({0}, lambda x: x > 0.5)"),
    "[x // 2 FOR x IN {integers}<| IF x > 1>]",
    "[{integer}, 2,]",
    "({text}).trim().left({count})",
    "({double}).abs().<floor|ceil>()",
    (f"{EITHER}_first({{integers}}, x -> x > 1)", "list_filter({0}, lambda x: x > 1)[1]"),
    (
        "<|list_|array_>any_match({vector}, x -> x > 1)",
        "len(list_filter({0}, lambda x: x > 1)) > 0",
    ),
    ("<struct|row>({bigint}, {text})", "{'a': {0}, 'b': {1}}"),
    ("named_struct('a', {any})", "{'a': {0}}"),
    ("get_field({struct}, 'a')", "{0}.a"),
    "map(['a', 'b'], [{small}, {small}])",
    "<map_keys|map_values|map_entries>({map})",
    "<map_extract|element_at>({map}, {needle})",
]

DOCUMENT = (
    """'{ "a": [1, 2.5, "x y", null, {"b": true}], "c d": -3, "e": "\\u00e9\\"", "0": {} }'"""
)
PATHS = '<a|c d|0|e|z|$|$.a[1]|$.a[#-1].b|$.a[3]|$.a[9]|$."c d"|$.e.f|/a/2|/a/4/b>'
JSON = [
    f"<json_extract_string|json_exists|json_type|json_keys>({DOCUMENT}, '{PATHS}')",
    f"json_array_length({DOCUMENT}, '{PATHS}')",
    f"json_extract({DOCUMENT}, '<a|$.a[4]|$.a[3]|z>')::VARCHAR",
    f"({DOCUMENT} -> 'a' ->> {{count}})",
    "json_valid({text})",
    f"<json_extract_string|json_type>({DOCUMENT}, '<$.a[*]|$.a[*].b|$.*[1]|$.z[*]|$.*.*>')",
    f"json({DOCUMENT} -> 'a')::VARCHAR",
    *(
        f"<to_json|json_quote|json_array>({{{pool}}})::VARCHAR"
        for pool in ["text", "integer", "boolean", "date", "integers", "struct", "map"]
    ),
    "array_to_json({integers})::VARCHAR",
    "row_to_json({struct})::VARCHAR",
    "json_object('a', {text}, 'b', json_array({small}, to_json({integers})))::VARCHAR",
    "({integers}::JSON)::VARCHAR",
]

FORMS = OPERATORS + CASTS + CONDITIONALS + MATHEMATICS + TEXT + TIMES + NESTED + JSON
