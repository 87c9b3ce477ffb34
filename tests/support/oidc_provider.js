// A real OpenID Connect provider. The login "ada+ops+shop", with any password, is Ada in the groups ops and shop.
import { createRequire } from "node:module";
import process from "node:process";

const [installDirectory, port, redirectUri] = process.argv.slice(2);
const { default: Provider } = createRequire(`${installDirectory}/`)("oidc-provider");

const provider = new Provider(`http://localhost:${port}`, {
  clients: [{ client_id: "banditd", client_secret: "the-client-secret", redirect_uris: [redirectUri] }],
  claims: { openid: ["sub"], profile: ["name"], email: ["email", "email_verified"], groups: ["groups"] },
  pkce: { required: () => true },
  /** @type {(context: unknown, login: string) => object} */
  findAccount(_, login) {
    const [name, ...groups] = login.split("+");
    const claims = { sub: login, name: name.toUpperCase(), email: `${name}@shop.example`, email_verified: true, groups };
    return { accountId: login, claims: () => claims };
  },
});
provider.listen(Number(port), "127.0.0.1");
