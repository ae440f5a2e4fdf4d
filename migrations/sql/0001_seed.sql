INSERT INTO ebbtide.control (secret) VALUES (gen_random_uuid()::text || gen_random_uuid()::text);
INSERT INTO ebbtide.api_stamp DEFAULT VALUES;
INSERT INTO ebbtide.policies (name, spec, debounce)
VALUES ('default', '{"sleep_after": "15m", "warn_before": ["1h"], "recycle_after": "3d"}', '30 s');

-- Queues turn over entirely, so vacuum them by dead rows and not by their share of the table.
ALTER TABLE ebbtide.outbox SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
ALTER TABLE ebbtide.notifications SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
ALTER TABLE ebbtide.tasks SET (autovacuum_vacuum_scale_factor = 0.02);
-- Room on each page lets a signal rewrite its row without touching an index.
ALTER TABLE ebbtide.vms SET (fillfactor = 70);
-- These grow at one end, and each of their rows is soon rewritten: full pages would all be split.
ALTER INDEX ebbtide.outbox_pkey SET (fillfactor = 45);
ALTER INDEX ebbtide.tasks_pkey SET (fillfactor = 45);
ALTER INDEX ebbtide.tasks_target SET (fillfactor = 45);
ALTER INDEX ebbtide.tasks_agent SET (fillfactor = 45);
