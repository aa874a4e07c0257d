"""Every aggregate and window function, and every kind of frame. `forms.py` explains the notation.

Each aggregate is run by groups and over frames. A form that has its own `OVER` is run as it is.
"""

TWO_NUMBERS = (
    "<corr|covar_pop|covar_samp|regr_slope|regr_intercept|regr_count|regr_r2|regr_avgx|regr_avgy"
    "|regr_sxx|regr_syy|regr_sxy>"
)
MOVING = "OVER (PARTITION BY g ORDER BY i ROWS 2 PRECEDING)"

AGGREGATES = [
    "<count|min|max|first|last|any_value|list|array_agg|mode>({any})",
    "count(<|*>)",
    "count(DISTINCT {any})",
    "<sum|avg>(DISTINCT {tame})",
    "<sum|avg>(DISTINCT {integer})",
    "<sum|avg>(DISTINCT {decimal})",
    "<sum|avg|mean|median>({number})",
    "<sum|avg>({boolean})",
    "<sum|avg>({length})",
    "<stddev|stddev_samp|stddev_pop|variance|var_samp|var_pop|skewness>({number})",
    "<stddev|var_pop|skewness>({modest})",
    ("<var|var_sample>({modest})", "var_samp({0})"),
    ("var_population({modest})", "var_pop({0})"),
    f"{TWO_NUMBERS}({{tame}}, {{tame}})",
    f"{TWO_NUMBERS}({{float}}, {{tinyint}})",
    ("covar({tame}, {tame})", "covar_samp({0}, {1})"),
    "quantile_cont({number}, <0|0.25|0.95|1>)",
    ("percentile_cont({modest}, 0.3)", "quantile_cont({0}, 0.3)"),
    "<bit_and|bit_or|bit_xor>({whole})",
    "<bool_and|bool_or|count_if>({boolean})",
    "string_agg({text}<|, '; '>)",
    "<arg_min|arg_max|min_by|max_by>({text}, {flat})",
    "<min|max>({flat}, 2)",
    ("<min|max>_k({bigint}, 2)", "<0>({0}, 2)"),
    "<first|last|list>({small} ORDER BY {flat} <ASC|DESC>, i)",
    "<sum|count|min|median>({small}) FILTER (WHERE {boolean})",
    ("approx_<distinct|count_distinct>({small})", "count(DISTINCT {0})"),
    "<product|kurtosis|kurtosis_pop|sem|favg|fsum|kahan_sum|sumkahan>({modest}::DOUBLE)",
    "mad({modest}::DOUBLE)",
    "<geomean|geometric_mean>({count})",
    "<quantile|quantile_disc>({small}, <0|0.3|0.5|1>)",
    "quantile_disc({flat}, 0.7)",
    "<min|max>(DISTINCT {small})",
    (f"json_group_array({{small}}) {MOVING}", f"to_json(list({{0}}) {MOVING})::VARCHAR"),
    (
        f"json_group_object('k', {{small}}) {MOVING}",
        f"'{{' || string_agg('\"k\":' || coalesce({{0}}::VARCHAR, 'null')) {MOVING} || '}}'",
    ),
    "<argmax|argmin>({text}, {small})",
    "arbitrary({text})",
    "countif({boolean})",
    "<group_concat|listagg>({text}<|, '; '>)",
    "<wavg|weighted_avg>({small}, {count})",
]

# Each row of a group has a bit of its own, so the sum tells which rows are in the frame.
MEMBERS = "sum(1 << (i % 32)) OVER (PARTITION BY g ORDER BY"
ORDERS = "<ASC NULLS LAST|DESC NULLS LAST|ASC NULLS FIRST|DESC NULLS FIRST>"


def frames(near, far):
    return (
        f"<{far} PRECEDING|BETWEEN {far} PRECEDING AND {near} PRECEDING"
        f"|BETWEEN UNBOUNDED PRECEDING AND {near} PRECEDING|BETWEEN CURRENT ROW AND {far} FOLLOWING"
        f"|BETWEEN {near} FOLLOWING AND UNBOUNDED FOLLOWING"
        f"|BETWEEN {near} PRECEDING AND {near} FOLLOWING>"
    )


EXCLUDED = "EXCLUDE <CURRENT ROW|GROUP|TIES|NO OTHERS>"
AROUND = "BETWEEN 2 PRECEDING AND 2 FOLLOWING"
HOUR, DAY, MONTH = (f"INTERVAL '1 {unit}'" for unit in ["hour", "day", "month"])
BY_GROUP = "OVER (PARTITION BY g ORDER BY"
WINDOWS = [
    f"{MEMBERS} {{any}} {ORDERS})",
    f"{MEMBERS} {{small}}, i ROWS {frames(1, 3)})",
    f"{MEMBERS} {{small}} {ORDERS} <GROUPS|RANGE> {frames(1, 2)})",
    f"{MEMBERS} {{double}} {ORDERS} RANGE {frames(0.5, 2)})",
    f"{MEMBERS} {{decimal}} {ORDERS} RANGE {frames(0.5, 2)})",
    f"{MEMBERS} {{small}} RANGE {frames(0.5, 1.5)})",
    f"{MEMBERS} {{date}} {ORDERS} RANGE {frames(1, 30)})",
    f"{MEMBERS} {{moment}} <ASC|DESC> RANGE {frames(HOUR, MONTH)})",
    f"{MEMBERS} {{moment}} RANGE {frames(DAY, DAY)})",
    f"{MEMBERS} {{length}} RANGE {frames(HOUR, DAY)})",
    f"{MEMBERS} {{small}} <GROUPS|RANGE> {frames(1, 2)} {EXCLUDED})",
    f"{MEMBERS} i // 2, i ROWS {frames(1, 3)} EXCLUDE CURRENT ROW) + 0 * {{small}}",
    f"<count|min|avg|median|stddev>({{modest}}) {BY_GROUP} i // 2 RANGE {AROUND} {EXCLUDED})",
    f"count(DISTINCT {{small}}) {BY_GROUP} i // 2 GROUPS {AROUND} {EXCLUDED})",
    f"<list|first_value|last_value>({{small}}) {BY_GROUP} i ROWS {AROUND} {EXCLUDED})",
    f"fill({{modest}}::DOUBLE) {BY_GROUP} i * i)",
    "count(*) OVER (PARTITION BY g, {any})",
    f"<rank|dense_rank|rank_dense|percent_rank|cume_dist>() {BY_GROUP} {{any}} <ASC|DESC>)",
    f"rank() {BY_GROUP} {{small}}) - row_number() {BY_GROUP} i DESC)",
    f"ntile(<1|3|10>) {BY_GROUP} {{small}}, i)",
    f"<lag|lead>({{any}}) {BY_GROUP} i)",
    f"<lag|lead>({{small}}, <0|2|-1><|, 7><| IGNORE NULLS>) {BY_GROUP} i)",
    f"<lag|lead>({{double}}, {{count}}, {{double}}) {BY_GROUP} i)",
    f"<lag|lead>({{small}}, 1, {{small}}) {BY_GROUP} i)",
    f"<first_value|last_value>({{small}}<| IGNORE NULLS>) {BY_GROUP} i ROWS {frames(1, 2)})",
    f"nth_value({{small}}, <1|2><| IGNORE NULLS>) {BY_GROUP} i ROWS {frames(1, 2)})",
]

FORMS = AGGREGATES + WINDOWS
