-- The only clock.
CREATE FUNCTION ebbtide.now() RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
AS $$ SELECT statement_timestamp() $$;

-- A version 7 UUID: ids sort by age, so listings page by id and indexes grow at one end.
CREATE FUNCTION ebbtide.new_id() RETURNS uuid LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    micros bigint := date_part('epoch', clock_timestamp()) * 1e6;
BEGIN
    RETURN encode(overlay(uuid_send(gen_random_uuid())
        PLACING int8send((micros / 1000) << 16 | 28672 | (micros % 1000 * 4)) FROM 1), 'hex');
END $$;

-- A duration as the API writes it, or NULL. Counted in seconds, so no time zone can stretch it.
CREATE FUNCTION ebbtide.duration(written text) RETURNS interval LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT make_interval(secs => least(sum(part::numeric * unit), 1e10)::float8)
    FROM unnest(
        regexp_match(written, '^(?:([0-9]{1,15})d)?(?:([0-9]{1,15})h)?(?:([0-9]{1,15})m)?'
                              '(?:([0-9]{1,15})s)?(?:([0-9]{1,15})ms)?$'),
        ARRAY[86400, 3600, 60, 1, 0.001]
    ) AS parts(part, unit)
    HAVING sum(part::numeric) > 0
$$;

-- SQLSTATE EBnnn is the refusal that the API answers with HTTP status nnn.
CREATE FUNCTION ebbtide.refuse(status int, message text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = 'EB' || status, MESSAGE = message;
END $$;
