CREATE SOURCE a (t BIGINT, k TEXT, v DOUBLE) FROM '-' WITH (known = 't', max_diff = 3);
WITH joined AS (
  SELECT a.*, b.v AS best, c.v AS other
  FROM a ASOF LEFT JOIN a b ON a.k = b.k AND a.t > b.t ASOF LEFT JOIN a c ON a.t >= c.t AND a.k <> c.k
), smoothed AS (
  SELECT *, avg(v) OVER (w ROWS 2 PRECEDING) AS mean, lag(v) OVER w AS before, rank() OVER w AS place
  FROM joined WINDOW w AS (PARTITION BY k ORDER BY t)
), bars AS (
  SELECT window_end AS t, k, count(DISTINCT before) AS kinds, sum(place) AS places, stddev(mean) AS spread,
         median(best) AS middle, last(other ORDER BY place) AS other
  FROM hop(TABLE(smoothed), DESCRIPTOR(t), 20, 10) GROUP BY ALL
)
SELECT k, count(DISTINCT kinds), sum(places), avg(spread), max(middle), list(other)
FROM percentile_watermark(TABLE(bars), DESCRIPTOR(t), 4, 50, 2) GROUP BY k TRIGGER COUNTING 2
