CREATE TABLE rho_fsm_schema (version integer PRIMARY KEY);
CREATE TABLE rho_fsm_lines (
    session_id uuid NOT NULL,
    position integer NOT NULL,
    line bytea NOT NULL,
    PRIMARY KEY (session_id, position)
);
INSERT INTO rho_fsm_schema VALUES (1);
