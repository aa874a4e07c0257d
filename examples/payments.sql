CREATE SOURCE labels FROM 'examples/labels.csv' WITH (key = 'shop', known = 'ts');
CREATE SOURCE payments FROM 'examples/payments.csv'
  WITH (key = 'shop', known = 'arrived', event = 'paid', id = 'payment', deleted = 'refunded');
