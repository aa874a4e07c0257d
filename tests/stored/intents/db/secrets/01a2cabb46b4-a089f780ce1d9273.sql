thence secret 1
»~ºCREATE SOURCE s (v INT) FROM 'kafka://127.0.0.1:9/t' WITH (sasl.password = 'made-up-phrase')