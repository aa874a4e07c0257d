CREATE SOURCE a (t BIGINT, k TEXT, v DOUBLE) FROM '-' WITH (known = 't', max_diff = 3);
WITH ranked AS (
  SELECT *, dense_rank() OVER w AS place, date_trunc('month', DATE '2024-01-01' + t::INT) AS month,
         v::DECIMAL(5, 2) AS exact, max(v) OVER w AS top
  FROM a WINDOW w AS (PARTITION BY k ORDER BY t)
), joined AS (
  SELECT a.*, b.place AS other, c.place AS third
  FROM ranked a ASOF LEFT JOIN ranked b ON a.k = b.k AND a.t > b.t
  ASOF LEFT JOIN ranked c ON a.t >= c.t AND a.k <> c.k
), lagged AS (
  SELECT *, lag(other) OVER (PARTITION BY month ORDER BY t) AS before, max(third) OVER (ORDER BY t) AS most
  FROM joined
), bars AS (
  SELECT window_end AS t, month, max(before) AS before, count(DISTINCT most) AS kinds, min(top) AS top,
         round(corr(v, place), 6) AS r, round(quantile_cont(v, 0.5), 3) AS middle, round(avg(exact), 3)::DOUBLE AS mean
  FROM tumble(TABLE(lagged), DESCRIPTOR(t), 20) GROUP BY ALL
)
SELECT month, max(before), count(DISTINCT before), sum(kinds), max(top), max(r), max(middle), max(mean)
FROM bars GROUP BY month TRIGGER COUNTING 1
