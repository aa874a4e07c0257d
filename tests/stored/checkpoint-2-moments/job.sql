CREATE SOURCE a (t BIGINT, k TEXT, v DOUBLE) FROM '-' WITH (known = 't', max_diff = 3);
SELECT window_end, k, sum(v), avg(v), var_pop(v), skewness(v), corr(v, t), covar_samp(v, t), regr_slope(v, t),
       regr_avgx(v, t), regr_syy(v, t)
FROM tumble(TABLE(a), DESCRIPTOR(t), 35) GROUP BY ALL
